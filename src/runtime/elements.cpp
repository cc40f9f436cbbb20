#include "runtime/elements.h"

#include <cmath>
#include <cstring>

#include "runtime/cuda_driver.h"

namespace kiln {
namespace {

double widen_f16(uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<double>(bits & 1023);
  double size = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -size : size;
}

int64_t number_bits(uint64_t raw, DType dtype) {
  if (dtype == DType::kBool) return raw != 0 ? 1 : 0;
  if (dtype == DType::kF16) return std::bit_cast<int64_t>(widen_f16(raw));
  if (dtype == DType::kF8E5M2) return std::bit_cast<int64_t>(widen_f16(raw << 8));
  if (dtype == DType::kF8E4M3) {
    const uint64_t size = (raw & 0x7f) == 0x7f ? 0x7e00 : (raw & 0x7f) << 7;
    return std::bit_cast<int64_t>(widen_f16((raw & 0x80) << 8 | size) * 256);
  }
  if (dtype == DType::kBF16 || dtype == DType::kF32) {
    const auto single = static_cast<uint32_t>(dtype == DType::kBF16 ? raw << 16 : raw);
    return std::bit_cast<int64_t>(static_cast<double>(std::bit_cast<float>(single)));
  }
  const int unused = is_signed_integer(dtype) ? 64 - bits_in(dtype) : 0;
  return static_cast<int64_t>(raw << unused) >> unused;
}

}  // namespace

int64_t read_element(Host& host, const TensorInfo& tensor) {
  const size_t bytes = bytes_of(tensor.dtype);
  uint64_t raw = 0;
  if (tensor.device.is_cuda()) {
    void* stream = host.current_stream(tensor.device);
    host.while_blocked(
        [&] { CudaDevice::get(tensor.device).read(&raw, tensor.data, bytes, stream); });
  } else {
    std::memcpy(&raw, tensor.data, bytes);
  }
  return number_bits(raw, tensor.dtype);
}

}  // namespace kiln
