#include "select/known_values.h"

#include <optional>

namespace kiln::select {
namespace {

using ir::Node;
using ir::Op;
using ir::Prim;

constexpr int kDeepest = 10;

struct Range {
  int64_t lo;
  int64_t hi;
};

bool only_moves(const Node& node) { return node.prim == Prim::kCopy || node.is_plain_view(); }

std::optional<Range> combine(Op op, DType dtype, Range a, Range b) {
  const auto truth = [](bool always, bool ever) { return Range{always ? 1 : 0, ever ? 1 : 0}; };
  if (op == Op::kLe) return truth(a.hi <= b.lo, a.lo <= b.hi);
  if (op == Op::kLt) return truth(a.hi < b.lo, a.lo < b.hi);
  if (op == Op::kAnd && dtype == DType::kBool) return Range{a.lo & b.lo, a.hi & b.hi};
  const bool is_sum = op == Op::kAdd && dtype == DType::kI64 &&
                      !__builtin_add_overflow(a.lo, b.lo, &a.lo) &&
                      !__builtin_add_overflow(a.hi, b.hi, &a.hi);
  return is_sum ? std::optional(a) : std::nullopt;
}

std::optional<Range> range_of(const Node& node, int depth) {
  if (depth > kDeepest || (node.dtype != DType::kI64 && node.dtype != DType::kBool))
    return std::nullopt;
  if (node.prim == Prim::kConstant) return Range{node.scalar.bits, node.scalar.bits};
  // A bound that stands for no limit is no bound.
  if (node.prim == Prim::kIndex && node.dtype == DType::kI64 && node.expr->lo > -sym::kInfinity)
    return Range{node.expr->lo, node.expr->hi < sym::kInfinity ? node.expr->hi : INT64_MAX};
  if (only_moves(node)) return range_of(*node.operands[0], depth + 1);
  if (node.prim != Prim::kPointwise || node.operands.size() != 2) return std::nullopt;
  const auto a = range_of(*node.operands[0], depth + 1);
  const auto b = a ? range_of(*node.operands[1], depth + 1) : std::nullopt;
  return a && b ? combine(node.op, node.dtype, *a, *b) : std::nullopt;
}

}  // namespace

bool is_always_zero(const Node& floats) {
  if (!is_float(floats.dtype)) return false;
  if (floats.prim == Prim::kConstant) return floats.scalar.real() == 0;
  const bool is_pointwise = floats.prim == Prim::kPointwise;
  if (only_moves(floats) || (is_pointwise && floats.op == Op::kCast))
    return is_always_zero(*floats.operands[0]);
  if (!is_pointwise || floats.op != Op::kWhere) return false;
  const auto truth = range_of(*floats.operands[0], 0);
  return truth && truth->lo == truth->hi &&
         is_always_zero(*floats.operands[truth->lo != 0 ? 1 : 2]);
}

}  // namespace kiln::select
