#include "ir/scalar.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace kiln::ir {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double round_to(DType dtype, double value) {
  if (!std::isfinite(value)) return value;
  const FloatFormat& format = traits(dtype).format;
  int exponent = 0;
  std::frexp(value, &exponent);
  const int unit = std::max(exponent, format.least_normal_exponent) - format.digits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
  return std::abs(rounded) <= format.largest ? rounded : std::copysign(kInfinity, value);
}

}  // namespace

bool accepts(Domain domain, DType dtype) {
  if (dtype == DType::kOpaque) return false;
  if (domain == Domain::kAny) return true;
  if (is_float(dtype)) {
    return math_type(dtype) == dtype && domain != Domain::kInteger && domain != Domain::kBits;
  }
  if (dtype == DType::kBool) return domain == Domain::kBits || domain == Domain::kComparable;
  return domain != Domain::kFloat;
}

bool is_well_typed(Op op, std::span<const DType> operands, DType result) {
  if (std::ssize(operands) != traits(op).arity) return false;
  const DType taken = operands.back();
  for (size_t k = 0; k < operands.size(); ++k) {
    if (operands[k] != (op == Op::kWhere && k == 0 ? DType::kBool : taken)) return false;
  }
  if (op == Op::kFromBits) return taken == DType::kI64 && result == DType::kF64;
  return accepts(traits(op).domain, taken) &&
         (op == Op::kCast || result == (traits(op).gives_bool ? DType::kBool : taken));
}

Scalar Scalar::of_real(DType dtype, double value) {
  if (is_integer(dtype)) {
    return of_integer(dtype, std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN);
  }
  if (!is_float(dtype)) return {value != 0 ? 1 : 0};
  // PyTorch reaches the narrower types through float32, rounding twice.
  if (dtype != DType::kF64) value = round_to(dtype, round_to(DType::kF32, value));
  return {std::bit_cast<int64_t>(value)};
}

Scalar Scalar::of_integer(DType dtype, int64_t value) {
  if (dtype == DType::kF64) return of_real(dtype, static_cast<double>(value));
  if (!is_integer(dtype)) return of_real(dtype, static_cast<float>(value));
  const int unused = 64 - bits_in(dtype);
  return {is_signed_integer(dtype) ? value << unused >> unused : value & highest(dtype)};
}

Scalar identity(Reducer reducer, DType dtype) {
  if (reducer != Reducer::kMax && reducer != Reducer::kMin) {
    return Scalar::of_integer(dtype, reducer == Reducer::kProd ? 1 : 0);
  }
  const bool low = reducer == Reducer::kMax;
  if (is_float(dtype)) return Scalar::of_real(dtype, low ? -kInfinity : kInfinity);
  return {low ? lowest(dtype) : highest(dtype)};
}

std::string scalar_text(Scalar value, DType dtype) {
  return is_float(dtype) ? float_text(value.real()) : cat(value.bits);
}

Scalar parse_scalar(Scanner& in, DType dtype) {
  return is_float(dtype) ? Scalar::of_real(dtype, in.real())
                         : Scalar::of_integer(dtype, in.integer());
}

}  // namespace kiln::ir
