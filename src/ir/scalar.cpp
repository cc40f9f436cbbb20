#include "ir/scalar.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace kiln::ir {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double round_to(double value, int digits, int min_exponent, int max_exponent) {
  if (!std::isfinite(value)) return value;
  int exponent = 0;
  std::frexp(value, &exponent);
  const int unit = std::max(exponent, min_exponent) - digits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
  return std::abs(rounded) < std::ldexp(1, max_exponent) ? rounded
                                                         : std::copysign(kInfinity, value);
}

}  // namespace

bool accepts(Domain domain, DType dtype) {
  if (dtype == DType::kOpaque) return false;
  if (domain == Domain::kAny) return true;
  if (is_float(dtype)) {
    return !is_half(dtype) && domain != Domain::kInteger && domain != Domain::kBits;
  }
  if (dtype == DType::kBool) return domain == Domain::kBits || domain == Domain::kComparable;
  return domain != Domain::kFloat;
}

Scalar Scalar::of_real(DType dtype, double value) {
  if (dtype == DType::kBool) return {value != 0 ? 1 : 0};
  if (!is_float(dtype)) {
    return of_integer(dtype, std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN);
  }
  // PyTorch reaches the 16-bit types through float32, rounding twice.
  if (dtype != DType::kF64) value = round_to(value, 24, -125, 128);
  if (dtype == DType::kBF16) value = round_to(value, 8, -125, 128);
  if (dtype == DType::kF16) value = round_to(value, 11, -13, 16);
  return {std::bit_cast<int64_t>(value)};
}

Scalar Scalar::of_integer(DType dtype, int64_t value) {
  switch (dtype) {
    case DType::kU8:
      return {static_cast<uint8_t>(value)};
    case DType::kI8:
      return {static_cast<int8_t>(value)};
    case DType::kI16:
      return {static_cast<int16_t>(value)};
    case DType::kI32:
      return {static_cast<int32_t>(value)};
    case DType::kI64:
      return {value};
    case DType::kF64:
      return of_real(dtype, static_cast<double>(value));
    default:
      return of_real(dtype, static_cast<float>(value));
  }
}

Scalar identity(Reducer reducer, DType dtype) {
  if (reducer != Reducer::kMax && reducer != Reducer::kMin) {
    return Scalar::of_integer(dtype, reducer == Reducer::kProd ? 1 : 0);
  }
  const bool low = reducer == Reducer::kMax;
  if (is_float(dtype)) return Scalar::of_real(dtype, low ? -kInfinity : kInfinity);
  return {low ? traits(dtype).lowest : traits(dtype).highest};
}

std::string scalar_text(Scalar value, DType dtype) {
  return is_float(dtype) ? float_text(value.real()) : cat(value.bits);
}

}  // namespace kiln::ir
