// Python's arithmetic on floats, which a program repeats bit for bit between its kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kiln {

namespace builtin {
// (operation, left, right) -> a number; or a miss, where `compute` gives nothing.
inline constexpr std::string_view kCompute = "kiln.compute";
}  // namespace builtin

// Floats are given and returned as their bits. The numbers are part of printed programs.
enum class Arithmetic : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  // These give 0 or 1.
  kLess,
  kLessOrEqual,
  kEqual,
  kFromInteger,
  // These give integers.
  kFloor,
  kCeil,
  kRound,
  kNegate,
  kAbs,
  kSqrt,
  kExp,
  kLog,
  kSin,
  kCos,
  kTanh,
  kMax,
  kMin,
};

// By its name in Python's `math`, or `round`.
std::optional<Arithmetic> math_function(std::string_view name);
bool gives_float(Arithmetic op);
// Nothing where Python might raise an error, or give another kind of number.
std::optional<int64_t> compute(Arithmetic op, int64_t left, int64_t right);

}  // namespace kiln
