// Scalar operations, in the part of C that the targets' languages have in common.
#include <cmath>

#include "loop/source.h"

namespace kiln::loop {
namespace {

using ir::Op;

std::string cast(DType from, DType to, const std::string& x) {
  if (to == DType::kBool) return cat(x, " != 0");
  if (is_narrow_float(to)) return cat("round_", to, "((f32)", x, ')');
  // Through a wider integer, so that small ones wrap as in eager.
  if (is_float(from) && is_integer(to) && bytes_of(to) < 4) {
    return cat('(', to, to == DType::kU8 ? ")(i64)" : ")(i32)", x);
  }
  return cat('(', to, ')', x);
}

// Signed overflow is undefined, so integer arithmetic wraps through unsigned types.
std::string integer_op(Op op, DType dtype, const std::string& a, const std::string& b) {
  const std::string_view wrap = dtype == DType::kI64 ? "(u64)" : "(u32)";
  switch (op) {
    case Op::kNot:
      return cat(dtype == DType::kBool ? '!' : '~', a);
    case Op::kNeg:
      return cat("0 - ", wrap, a);
    case Op::kAbs:
      return cat(a, " < 0 ? 0 - ", wrap, a, " : ", wrap, a);
    case Op::kAdd:
    case Op::kSub:
    case Op::kMul:
      return cat(wrap, a, infix(op), wrap, b);
    case Op::kMax:
      return cat("KILN_MAX(", a, ", ", b, ')');
    case Op::kMin:
      return cat("KILN_MIN(", a, ", ", b, ')');
    default:
      if (!infix(op).empty()) return cat(a, infix(op), b);
      return cat("int_", traits(op).name, '(', a, ", ", b, ')');
  }
}

}  // namespace

std::string_view value_type(DType dtype) {
  return dtype == DType::kBool ? "i32" : traits(math_type(dtype)).name;
}

std::string_view memory_type(DType dtype) {
  if (dtype == DType::kBool) return "u8";
  if (is_float8(dtype)) return "u8";
  return is_half(dtype) ? "u16" : traits(dtype).name;
}

std::string literal(ir::Scalar value, DType dtype) {
  if (!is_float(dtype)) {
    if (value.bits == INT64_MIN) return cat("(", INT64_MIN + 1, "LL - 1)");
    return cat("((", value_type(dtype), ')', value.bits, dtype == DType::kI64 ? "LL)" : ")");
  }
  const double real = value.real();
  if (dtype == DType::kF64) {
    if (std::isfinite(real)) return cat('(', float_text(real), ')');
    return cat("f64_from_bits(", std::bit_cast<uint64_t>(real), "ULL)");
  }
  if (std::isfinite(real)) return cat('(', float_text(real), "f)");
  return cat("f32_from_bits(", std::bit_cast<uint32_t>(static_cast<float>(real)), "U)");
}

std::string from_memory(DType dtype, const std::string& text) {
  if (dtype == DType::kBool) return cat('(', text, " != 0)");
  return is_narrow_float(dtype) ? cat("widen_", dtype, '(', text, ')') : text;
}

std::string to_memory(DType dtype, const std::string& text) {
  return is_narrow_float(dtype) ? cat("narrow_", dtype, '(', text, ')') : text;
}

std::string scalar_op(Op op, DType from, DType to, std::span<const std::string> operands,
                      MathName math_name) {
  const std::string& a = operands.front();
  const std::string& b = operands.back();
  if (op == Op::kCast) return cast(from, to, a);
  if (op == Op::kFromBits) return cat("f64_from_bits(", a, ')');
  if (op == Op::kWhere) return cat(a, " ? ", operands[1], " : ", b);
  if (op == Op::kPhiloxLow || op == Op::kPhiloxHigh) {
    return cat("philox(", join(operands), op == Op::kPhiloxLow ? ", 0)" : ", 1)");
  }
  if (!is_float(from)) return integer_op(op, from, a, b);
  if (!infix(op).empty()) return cat(a, infix(op), b);
  switch (op) {
    case Op::kNeg:
      return cat('-', a);
    case Op::kDiv:
      return cat(a, " / ", b);
    case Op::kSignbit:
      return cat(math_name(Op::kCopysign, from), "(1, ", a, ") < 0");
    case Op::kMax:
    case Op::kMin:
    case Op::kRsqrt:
      return cat(traits(op).name, '_', from, '(', join(operands), ')');
    default:
      return cat(math_name(op, from), '(', join(operands), ')');
  }
}

std::string c_math_name(Op op, DType dtype) {
  return cat(op == Op::kAbs ? "fabs" : traits(op).name, dtype == DType::kF32 ? "f" : "");
}

std::string_view infix(Op op) {
  switch (op) {
    case Op::kAdd:
      return " + ";
    case Op::kSub:
      return " - ";
    case Op::kMul:
      return " * ";
    case Op::kAnd:
      return " & ";
    case Op::kOr:
      return " | ";
    case Op::kXor:
      return " ^ ";
    case Op::kEq:
      return " == ";
    case Op::kNe:
      return " != ";
    case Op::kLt:
      return " < ";
    case Op::kLe:
      return " <= ";
    default:
      return "";
  }
}

}  // namespace kiln::loop
