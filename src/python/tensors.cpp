#include "python/tensors.h"

#include <algorithm>

#include "base/error.h"
#include "python/watched_tensors.h"

namespace kiln::python {
namespace {

using dlpack::TypeCode;

// By DType.
constexpr std::array<dlpack::Type, 10> kTypes{{{TypeCode::kBool, 8},
                                               {TypeCode::kUInt, 8},
                                               {TypeCode::kInt, 8},
                                               {TypeCode::kInt, 16},
                                               {TypeCode::kInt, 32},
                                               {TypeCode::kInt, 64},
                                               {TypeCode::kFloat, 16},
                                               {TypeCode::kBFloat, 16},
                                               {TypeCode::kFloat, 32},
                                               {TypeCode::kFloat, 64}}};

}  // namespace

const dlpack::ExchangeApi& exchange_api(nanobind::handle capsule) {
  auto* api =
      static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nanobind::python_error();
  while (api != nullptr && api->version.major != 1) api = api->previous;
  if (api == nullptr) fail(Fault::kEnvironment, "this PyTorch does not offer version 1 of DLPack");
  return *api;
}

dlpack::Type dlpack_type(DType dtype) { return kTypes.at(static_cast<size_t>(dtype)); }

TensorInfo tensor_info(const dlpack::Tensor& tensor) {
  const auto rank = static_cast<size_t>(tensor.rank);
  return {tensor.data != nullptr ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr,
          static_cast<DType>(std::ranges::find(kTypes, tensor.type) - kTypes.begin()),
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
