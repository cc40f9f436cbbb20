#include "python/tensors.h"

#include "base/error.h"
#include "python/watched_tensors.h"

namespace kiln::python {

const dlpack::ExchangeApi& exchange_api(nanobind::handle capsule) {
  auto* api =
      static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nanobind::python_error();
  while (api != nullptr && api->version.major != 1) api = api->previous;
  if (api == nullptr) fail(Fault::kEnvironment, "this PyTorch does not offer version 1 of DLPack");
  return *api;
}

dlpack::Type dlpack_type(DType dtype) {
  return {static_cast<dlpack::TypeCode>(traits(dtype).encoding),
          static_cast<uint8_t>(bits_in(dtype))};
}

TensorInfo tensor_info(const dlpack::Tensor& tensor) {
  const auto rank = static_cast<size_t>(tensor.rank);
  return {tensor.data != nullptr ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr,
          tensor.type.lanes == 1
              ? dtype_of(static_cast<Encoding>(tensor.type.code), tensor.type.bits)
              : DType::kOpaque,
          {tensor.device_type == dlpack::kCuda ? tensor.device_index : -1},
          {tensor.sizes, rank},
          {tensor.strides, rank}};
}

std::optional<dlpack::Tensor> try_to_describe(const dlpack::ExchangeApi& api, PyObject* tensor) {
  dlpack::Tensor info{};
  if (!describe_watched(tensor, info) && api.describe_object(tensor, &info) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const bool is_known = info.device_type == dlpack::kCpu || info.device_type == dlpack::kCuda;
  return is_known ? std::optional(info) : std::nullopt;
}

}  // namespace kiln::python
