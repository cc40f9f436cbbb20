// Holds, side by side, the types of a program's arguments that have no symbols in them. A model has
// hundreds of weights, and to check each against its Buffer would miss the cache several times.
#pragma once

#include <optional>

#include "runtime/host.h"
#include "runtime/program.h"

namespace kiln {

class FixedTypes {
 public:
  explicit FixedTypes(const Program& program);

  // Whether the argument at this position has such a type, and is only read.
  bool covers(size_t argument) const { return kinds_[argument] >= 0; }
  // Whether kernels can take the tensor as it is. If not, the Buffer knows what is to be done.
  bool fits(size_t argument, const TensorInfo& tensor) const;

 private:
  struct Type {
    DType dtype;
    Device device;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;

    auto operator<=>(const Type&) const = default;
  };

  static std::optional<Type> type_of(const Buffer& buffer);

  std::vector<Type> types_;
  std::vector<int> kinds_;  // by argument: a position among the types, or -1
};

}  // namespace kiln
