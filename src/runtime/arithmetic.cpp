#include "runtime/arithmetic.h"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

namespace kiln {
namespace {

using enum Arithmetic;

// Up to here a double holds every integer.
constexpr int64_t kLargestExact = int64_t{1} << 53;

std::optional<int64_t> whole(double value) {
  if (!(std::abs(value) <= static_cast<double>(kLargestExact))) return std::nullopt;
  return static_cast<int64_t>(value);
}

int64_t bits(double value) { return std::bit_cast<int64_t>(value); }

// Python raises an error where a function makes a NaN or an infinity of ordinary numbers.
std::optional<int64_t> checked(double result, double a, double b = 0) {
  const bool is_new_nan = std::isnan(result) && !std::isnan(a) && !std::isnan(b);
  const bool is_new_infinity = std::isinf(result) && std::isfinite(a) && std::isfinite(b);
  return is_new_nan || is_new_infinity ? std::nullopt : std::optional(bits(result));
}

}  // namespace

std::optional<Arithmetic> math_function(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, Arithmetic>, 10> kNames{{{"floor", kFloor},
                                                                            {"ceil", kCeil},
                                                                            {"round", kRound},
                                                                            {"fabs", kAbs},
                                                                            {"sqrt", kSqrt},
                                                                            {"exp", kExp},
                                                                            {"log", kLog},
                                                                            {"sin", kSin},
                                                                            {"cos", kCos},
                                                                            {"tanh", kTanh}}};
  for (const auto& [known, op] : kNames) {
    if (known == name) return op;
  }
  return std::nullopt;
}

bool gives_float(Arithmetic op) {
  return !(op >= kLess && op <= kEqual) && !(op >= kFloor && op <= kRound);
}

std::optional<int64_t> compute(Arithmetic op, int64_t left, int64_t right) {
  const auto a = std::bit_cast<double>(left);
  const auto b = std::bit_cast<double>(right);
  switch (op) {
    case kAdd:
      return bits(a + b);
    case kSubtract:
      return bits(a - b);
    case kMultiply:
      return bits(a * b);
    case kDivide:
      return b == 0 ? std::nullopt : std::optional(bits(a / b));
    case kPower:
      return checked(std::pow(a, b), a, b);
    case kLess:
      return a < b ? 1 : 0;
    case kLessOrEqual:
      return a <= b ? 1 : 0;
    case kEqual:
      return a == b ? 1 : 0;
    case kFromInteger:
      if (left > kLargestExact || left < -kLargestExact) return std::nullopt;
      return bits(static_cast<double>(left));
    case kFloor:
      return whole(std::floor(a));
    case kCeil:
      return whole(std::ceil(a));
    case kRound:
      return whole(std::nearbyint(a));
    case kNegate:
      return bits(-a);
    case kAbs:
      return bits(std::abs(a));
    case kSqrt:
      return checked(std::sqrt(a), a);
    case kExp:
      return checked(std::exp(a), a);
    case kLog:
      return checked(std::log(a), a);
    case kSin:
      return checked(std::sin(a), a);
    case kCos:
      return checked(std::cos(a), a);
    case kTanh:
      return checked(std::tanh(a), a);
    case kMax:
      return b > a ? right : left;
    case kMin:
      return b < a ? right : left;
  }
  return std::nullopt;
}

}  // namespace kiln
