// Where CPython and PyTorch keep some fields. Reading those directly is what keeps the guards of a
// large model to microseconds. Each is found by experiment.
#pragma once

#include <nanobind/nanobind.h>

#include <array>

#include "python/dlpack.h"

namespace kiln::python::guards {

inline const intptr_t* words(const void* object) { return static_cast<const intptr_t*>(object); }
inline const intptr_t* follow(const intptr_t* object, int field) {
  return reinterpret_cast<const intptr_t*>(object[field]);  // NOLINT(performance-no-int-to-ptr)
}

// Positions in words.
struct Fields {
  int cell_content = 0;
  int class_order = 0;
  // Its code, its name and its two kinds of defaults.
  std::array<int, 4> function{};
  // Whether dict_version can be relied on.
  bool has_dict_versions = false;

  // Either all of the rest are known, or `tensor_impl` is 0.
  int tensor_impl = 0;
  // Of a TensorImpl, its storage, type and geometry lie in these, unless its rank is high.
  static constexpr int kImplBegin = 2;
  static constexpr int kHighestInlineRank = 5;
  int impl_end = 0;
  int impl_autograd = 0;
  int autograd_flags = 0;
  int autograd_grad_fn = 0;
};

// `specimens` is a kiln._guards.rules.Specimens.
Fields find_fields(const nanobind::object& specimens, const dlpack::ExchangeApi& api);

}  // namespace kiln::python::guards
