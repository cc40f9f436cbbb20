#include "python/watched_tensors.h"

#include <nanobind/stl/string.h>

#include <bit>
#include <unordered_map>

#include "base/error.h"
#include "base/shared_library.h"
#include "python/tensors.h"
#include "runtime/cuda_api.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

#define KILN_TORCH_TENSORS(X)                 \
  X(torch_get_const_data_ptr, void*, void**)  \
  X(aoti_torch_get_dim, void*, int64_t*)      \
  X(aoti_torch_get_sizes, void*, int64_t**)   \
  X(aoti_torch_get_strides, void*, int64_t**) \
  X(aoti_torch_get_dtype, void*, int32_t*)    \
  X(aoti_torch_get_device_type, void*, int32_t*)

// A tensor's object holds an at::Tensor right after its head.
void* handle_of(PyObject* tensor) { return tensor + 1; }

struct Watched {
  // In PyTorch's own numbers.
  using DTypeAndDevice = std::pair<int32_t, int32_t>;

  explicit Watched(const std::string& path) : library(SharedLibrary::open(path)) {
    if (!library) fail(Fault::kEnvironment, "cannot open ", SharedLibrary::last_error());
    KILN_TORCH_TENSORS(KILN_BIND_FUNCTION)
  }

  DTypeAndDevice kind_of(PyObject* tensor) const {
    DTypeAndDevice kind;
    aoti_torch_get_dtype(handle_of(tensor), &kind.first);
    aoti_torch_get_device_type(handle_of(tensor), &kind.second);
    return kind;
  }

  std::unique_ptr<SharedLibrary> library;
  KILN_TORCH_TENSORS(KILN_DECLARE_FUNCTION)
  std::unordered_map<PyObject*, std::pair<DTypeAndDevice, dlpack::Tensor>> tensors;
};

// Null until a weight is frozen. It is never destroyed, since tensors may outlive it.
Watched* watched = nullptr;

// `impl` is the address that its at::Tensor should hold. Returns whether it can be watched.
bool watch(nb::handle tensor, uintptr_t impl, const nb::object& services) {
  const auto info = try_to_describe(exchange_api(services.attr("DLPACK_API")), tensor.ptr());
  if (!info || *static_cast<uintptr_t*>(handle_of(tensor.ptr())) != impl) return false;
  if (watched == nullptr)
    watched = new Watched(nb::cast<std::string>(services.attr("CPU_LIBRARY")));
  watched->tensors[tensor.ptr()] = {watched->kind_of(tensor.ptr()), *info};
  return true;
}

}  // namespace

bool is_watched(PyObject* tensor) {
  return watched != nullptr && watched->tensors.contains(tensor);
}

bool describe_watched(PyObject* tensor, dlpack::Tensor& info) {
  if (!is_watched(tensor)) return false;
  const auto& [kind, first] = watched->tensors.at(tensor);
  if (watched->kind_of(tensor) != kind) return false;
  void* handle = handle_of(tensor);
  int64_t rank = 0;
  info = first;
  info.byte_offset = 0;
  const bool is_read = watched->torch_get_const_data_ptr(handle, &info.data) == 0 &&
                       watched->aoti_torch_get_dim(handle, &rank) == 0 &&
                       watched->aoti_torch_get_sizes(handle, &info.sizes) == 0 &&
                       watched->aoti_torch_get_strides(handle, &info.strides) == 0;
  info.rank = static_cast<int32_t>(rank);
  return is_read;
}

void bind_watched_tensors(nb::module_& module) {
  module.def("watch_tensor", watch);
  module.def("forget_tensor",
             [](uintptr_t id) { watched->tensors.erase(std::bit_cast<PyObject*>(id)); });
}

}  // namespace kiln::python
