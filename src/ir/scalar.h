// The operations on single elements, listed once with their traits, and scalar constants.
#pragma once

#include <bit>
#include <span>

#include "base/dtype.h"
#include "base/scanner.h"

namespace kiln::ir {

// Which operand types an operation takes. None takes 16-bit floats but kAny.
enum class Domain : uint8_t { kFloat, kNumber, kInteger, kBits, kComparable, kAny };

// X(enumerator, name, arity, domain, gives bool, cost in simple instructions).
// A kFloat operation without a rule in loop/scalar_source.cpp is the C function of its name.
#define KILN_SCALAR_OPS(X)                           \
  X(kNeg, neg, 1, kNumber, false, 1)                 \
  X(kAbs, abs, 1, kNumber, false, 1)                 \
  X(kNot, not, 1, kBits, false, 1)                   \
  X(kFloor, floor, 1, kFloat, false, 1)              \
  X(kCeil, ceil, 1, kFloat, false, 1)                \
  X(kTrunc, trunc, 1, kFloat, false, 1)              \
  X(kRint, rint, 1, kFloat, false, 1)                \
  X(kSqrt, sqrt, 1, kFloat, false, 8)                \
  X(kRsqrt, rsqrt, 1, kFloat, false, 8)              \
  X(kExp, exp, 1, kFloat, false, 12)                 \
  X(kExp2, exp2, 1, kFloat, false, 12)               \
  X(kExpm1, expm1, 1, kFloat, false, 20)             \
  X(kLog, log, 1, kFloat, false, 20)                 \
  X(kLog2, log2, 1, kFloat, false, 20)               \
  X(kLog10, log10, 1, kFloat, false, 20)             \
  X(kLog1p, log1p, 1, kFloat, false, 20)             \
  X(kSin, sin, 1, kFloat, false, 24)                 \
  X(kCos, cos, 1, kFloat, false, 24)                 \
  X(kTan, tan, 1, kFloat, false, 40)                 \
  X(kAsin, asin, 1, kFloat, false, 40)               \
  X(kAcos, acos, 1, kFloat, false, 40)               \
  X(kAtan, atan, 1, kFloat, false, 40)               \
  X(kSinh, sinh, 1, kFloat, false, 40)               \
  X(kCosh, cosh, 1, kFloat, false, 40)               \
  X(kTanh, tanh, 1, kFloat, false, 20)               \
  X(kAsinh, asinh, 1, kFloat, false, 40)             \
  X(kAcosh, acosh, 1, kFloat, false, 40)             \
  X(kAtanh, atanh, 1, kFloat, false, 40)             \
  X(kErf, erf, 1, kFloat, false, 20)                 \
  X(kErfc, erfc, 1, kFloat, false, 40)               \
  X(kLgamma, lgamma, 1, kFloat, false, 80)           \
  X(kSignbit, signbit, 1, kFloat, true, 1)           \
  X(kRequire, require, 1, kBits, false, 1)           \
  X(kCast, cast, 1, kAny, false, 1)                  \
  X(kFromBits, from_bits, 1, kInteger, false, 0)     \
  X(kAdd, add, 2, kNumber, false, 1)                 \
  X(kSub, sub, 2, kNumber, false, 1)                 \
  X(kMul, mul, 2, kNumber, false, 1)                 \
  X(kDiv, div, 2, kNumber, false, 8)                 \
  X(kFmod, fmod, 2, kNumber, false, 20)              \
  X(kPow, pow, 2, kNumber, false, 60)                \
  X(kAtan2, atan2, 2, kFloat, false, 40)             \
  X(kHypot, hypot, 2, kFloat, false, 20)             \
  X(kCopysign, copysign, 2, kFloat, false, 1)        \
  X(kNextafter, nextafter, 2, kFloat, false, 10)     \
  X(kMax, max, 2, kComparable, false, 1)             \
  X(kMin, min, 2, kComparable, false, 1)             \
  X(kAnd, and, 2, kBits, false, 1)                   \
  X(kOr, or, 2, kBits, false, 1)                     \
  X(kXor, xor, 2, kBits, false, 1)                   \
  X(kShiftLeft, shift_left, 2, kInteger, false, 2)   \
  X(kShiftRight, shift_right, 2, kInteger, false, 2) \
  X(kEq, eq, 2, kComparable, true, 1)                \
  X(kNe, ne, 2, kComparable, true, 1)                \
  X(kLt, lt, 2, kComparable, true, 1)                \
  X(kLe, le, 2, kComparable, true, 1)                \
  X(kWhere, where, 3, kAny, false, 1)                \
  X(kFma, fma, 3, kFloat, false, 1)                  \
  X(kPhiloxLow, philox_low, 3, kInteger, false, 16)  \
  X(kPhiloxHigh, philox_high, 3, kInteger, false, 16)

// On integers, kDiv truncates and kFmod takes the dividend's sign. kMax and kMin pass NaN on.
// kFromBits reads an int64 as a float64. kRequire is true, or else an error.
// The Philox pair are the halves of Philox4x32-10 for a key and the two halves of a counter.
enum class Op : uint8_t {
#define KILN_ENUMERATOR(enumerator, ...) enumerator,
  KILN_SCALAR_OPS(KILN_ENUMERATOR)
#undef KILN_ENUMERATOR
};

struct OpTraits {
  std::string_view name;
  int arity;
  Domain domain;
  bool gives_bool;
  int cost;
};

inline constexpr std::array kOps{
#define KILN_ROW(enumerator, name, arity, domain, gives_bool, cost) \
  OpTraits{#name, arity, Domain::domain, gives_bool, cost},
    KILN_SCALAR_OPS(KILN_ROW)
#undef KILN_ROW
};

constexpr const OpTraits& traits(Op op) { return kOps[static_cast<size_t>(op)]; }
bool accepts(Domain domain, DType dtype);
// Whether `op` takes operands of these types, and gives this result.
bool is_well_typed(Op op, std::span<const DType> operands, DType result);

// kSquaredDeviations is the sum of (x - mean)^2. It is a primitive so that a reduction that is
// split across processors can still read its input once. kExponentials is the sum of
// exp(x - the largest x), which only loop IR has, for the same reason.
enum class Reducer : uint8_t { kSum, kProd, kMax, kMin, kSquaredDeviations, kExponentials };

struct ReducerTraits {
  std::string_view name;
  Op combine;
};

inline constexpr std::array<ReducerTraits, 6> kReducers{{{"sum", Op::kAdd},
                                                         {"prod", Op::kMul},
                                                         {"max", Op::kMax},
                                                         {"min", Op::kMin},
                                                         {"squared_deviations", Op::kAdd},
                                                         {"exponentials", Op::kAdd}}};

constexpr const ReducerTraits& traits(Reducer reducer) {
  return kReducers[static_cast<size_t>(reducer)];
}

// Whether a partial result is more than one number.
constexpr bool keeps_state(Reducer reducer) {
  return reducer == Reducer::kSquaredDeviations || reducer == Reducer::kExponentials;
}

// A constant whose type is known from context: an integer, or the bits of a double.
struct Scalar {
  int64_t bits = 0;

  // Both convert to `dtype` as a cast would.
  static Scalar of_real(DType dtype, double value);
  static Scalar of_integer(DType dtype, int64_t value);

  double real() const { return std::bit_cast<double>(bits); }
  bool operator==(const Scalar&) const = default;
};

Scalar identity(Reducer reducer, DType dtype);
std::string scalar_text(Scalar value, DType dtype);
Scalar parse_scalar(Scanner& in, DType dtype);

}  // namespace kiln::ir
