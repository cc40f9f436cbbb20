#include "standalone/tensor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "runtime/cuda_driver.h"

namespace kiln::standalone {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int kHighestRank = 64;

void copy_elements(char* to, const char* from, const Tensor& target, const Tensor& source,
                   size_t dim) {
  const int64_t bytes = target.type.bits / 8;
  if (dim == target.sizes.size()) {
    std::memcpy(to, from, bytes);
    return;
  }
  if (dim + 1 == target.sizes.size() && target.strides[dim] == 1 && source.strides[dim] == 1) {
    std::memcpy(to, from, target.sizes[dim] * bytes);
    return;
  }
  for (int64_t k = 0; k < target.sizes[dim]; ++k) {
    copy_elements(to + k * target.strides[dim] * bytes, from + k * source.strides[dim] * bytes,
                  target, source, dim + 1);
  }
}

std::string download(const Tensor& tensor, void* stream) {
  std::string bytes(tensor.bytes(), '\0');
  CudaDevice::get(tensor.device).read(bytes.data(), tensor.data, bytes.size(), stream);
  return bytes;
}

}  // namespace

package::ElementType element_type(DType dtype) {
  return {static_cast<int>(traits(dtype).encoding), bits_in(dtype)};
}

DLDevice dl_device(Device device) {
  return {device.is_cuda() ? kDLCUDA : kDLCPU, std::max(device.cuda_index, 0)};
}

DLDataType dl_type(package::ElementType type) {
  return {static_cast<uint8_t>(type.code), static_cast<uint8_t>(type.bits), 1};
}

Tensor Tensor::over(const DLTensor& tensor) {
  const auto require = [](bool condition, std::string_view problem) {
    if (!condition) fail(Fault::kInput, problem);
  };
  const bool is_cuda = tensor.device.device_type == kDLCUDA && tensor.device.device_id >= 0;
  require(is_cuda || tensor.device.device_type == kDLCPU,
          "is neither on the CPU nor on a CUDA device");
  require(tensor.dtype.lanes == 1, "has elements of several lanes");
  require(tensor.ndim >= 0 && tensor.ndim <= kHighestRank &&
              (tensor.ndim == 0 || tensor.shape != nullptr),
          "has no valid shape");
  Tensor own{
      nullptr,
      tensor.data != nullptr ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr,
      {tensor.dtype.code, tensor.dtype.bits},
      {is_cuda ? tensor.device.device_id : -1},
      {tensor.shape, tensor.shape + tensor.ndim},
      std::vector<int64_t>(tensor.ndim)};
  int64_t dense = 1;
  for (int dim = tensor.ndim; dim-- > 0;) {
    own.strides[dim] = tensor.strides != nullptr ? tensor.strides[dim] : dense;
    require(own.sizes[dim] >= 0 && own.strides[dim] >= 0, "has a negative size or stride");
    require(!__builtin_mul_overflow(dense, own.sizes[dim], &dense), "has too many elements");
  }
  require(own.data != nullptr || dense == 0, "has no data");
  return own;
}

Tensor Tensor::adopt(DLManagedTensor* tensor) {
  std::shared_ptr<DLManagedTensor> owner(tensor, [](DLManagedTensor* own) { own->deleter(own); });
  Tensor adopted = over(tensor->dl_tensor);
  adopted.owner = std::move(owner);
  return adopted;
}

void Tensor::allocate(const std::function<std::shared_ptr<void>(int64_t)>& on_gpu) {
  const int64_t rounded = (bytes() / kAlignment + 1) * kAlignment;
  std::shared_ptr<void> memory;
  if (device.is_cuda()) {
    memory = on_gpu ? on_gpu(rounded) : CudaDevice::get(device).allocate_lasting(rounded);
  } else {
    memory.reset(std::aligned_alloc(kAlignment, rounded), std::free);
  }
  if (!memory) fail(Fault::kEnvironment, "out of memory: cannot allocate ", rounded, " bytes");
  data = memory.get();
  owner = memory;
}

TensorInfo Tensor::info() const {
  return {data, dtype_of(static_cast<Encoding>(type.code), type.bits), device, sizes, strides};
}

int64_t Tensor::bytes() const {
  return span_bytes({.dtype = DType::kU8, .sizes = sizes, .strides = strides}) * (type.bits / 8);
}

DLManagedTensor* Tensor::lend() const {
  struct Loan {
    DLManagedTensor managed;
    Tensor tensor;
  };
  auto* loan = new Loan{{{data, dl_device(device), static_cast<int32_t>(sizes.size()),
                          dl_type(type), nullptr, nullptr, 0},
                         nullptr,
                         [](DLManagedTensor* own) { delete static_cast<Loan*>(own->manager_ctx); }},
                        *this};
  loan->managed.manager_ctx = loan;
  loan->managed.dl_tensor.shape = loan->tensor.sizes.data();
  loan->managed.dl_tensor.strides = loan->tensor.strides.data();
  return &loan->managed;
}

void upload(const Tensor& to, std::string_view bytes, void* stream) {
  if (to.bytes() == 0) return;
  if (to.device.is_cuda())
    return CudaDevice::get(to.device).write(to.data, bytes.data(), to.bytes(), stream);
  std::memcpy(to.data, bytes.data(), to.bytes());
}

void transfer(const Tensor& to, const Tensor& from, void* stream) {
  if (from.device.is_cuda() && from.bytes() != 0) return upload(to, download(from, stream), stream);
  upload(to, {static_cast<const char*>(from.data), static_cast<size_t>(from.bytes())}, stream);
}

void copy(const Tensor& to, const Tensor& from, void* stream) {
  if (to.type != from.type || to.device != from.device || to.sizes != from.sizes)
    fail(Fault::kInternal, "a tensor of ", from.type, " cannot be copied to one of ", to.type);
  if (to.bytes() == 0) return;
  if (!to.device.is_cuda())
    return copy_elements(static_cast<char*>(to.data), static_cast<const char*>(from.data), to, from,
                         0);
  std::string target = download(to, stream);
  copy_elements(target.data(), download(from, stream).data(), to, from, 0);
  upload(to, target, stream);
}

}  // namespace kiln::standalone
