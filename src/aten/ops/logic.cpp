// Comparisons, bitwise operations and selection.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

using Comparison = Term (*)(ir::Operand, ir::Operand);

Term compare(const Args& a, Comparison comparison) {
  const DType common = a.common_type({0, 1});
  return comparison(widen(a.value(0, common)), widen(a.value(1, common)));
}

Term truth(const Args& a, size_t i) { return a.value(i, DType::kBool); }

// A test that only floats can pass.
template <typename Test>
Term test_float(const Args& a, Test test) {
  const Term x = widen(a.tensor(0));
  return is_float(x->dtype) ? test(x) : a.constant(DType::kBool, 0, a.shape());
}

Term clamp_between(const Args& a, size_t lo, size_t hi) {
  for (const size_t bound : {lo, hi}) {
    const Expr number = a.at(bound).expr;
    if (!is_integer(a.dtype()) || a.at(bound).kind != Argument::Kind::kInt) continue;
    if (number->hi < lowest(a.dtype()) || number->lo > highest(a.dtype())) {
      throw Unsupported{"PyTorch's releases differ about a bound that the type cannot hold"};
    }
  }
  Term x = a.operand(0);
  if (a.has(lo)) x = maximum(a.operand(lo), x);
  return a.has(hi) ? minimum(a.operand(hi), x) : x;
}

Term ignoring_nan(const Args& a, Op op) {
  const Term x = a.operand(0);
  const Term y = a.operand(1);
  return where(is_nan(x), y, where(is_nan(y), x, ir::apply(op, {x, y})));
}

Term nan_to_num(const Args& a) {
  const Term x = a.operand(0);
  if (!is_float(x->dtype)) return x;
  const auto choice = [&](size_t i, double otherwise) {
    return a.has(i) ? a.operand(i) : a.constant(x->dtype, otherwise);
  };
  const double limit = traits(a.dtype()).format.largest;
  return where(is_nan(x), choice(1, 0),
               where(eq(x, kInf), choice(2, limit), where(eq(x, -kInf), choice(3, -limit), x)));
}

Term triangle(const Args& a, bool upper) {
  const Term x = a.tensor(0);
  const Exprs index = a.indices(x->shape);
  const Expr above = index[x->rank() - 1] - index[x->rank() - 2] - a.size(1);
  return view(x, x->shape, index, {upper ? above : -above});
}

// Compares with every candidate, which pays while they are few.
Term is_among(const Args& a) {
  constexpr int64_t kMostCandidates = 256;
  const DType common = a.common_type({0, 1});
  const Term candidates = flatten(widen(a.value(1, common)));
  if (candidates->shape[0]->hint > kMostCandidates)
    throw Unsupported{"sorting so many candidates is quicker"};
  Shape column = a.shape();
  column.push_back(a.number(1));
  const Term matches = eq(reshape(widen(a.value(0, common)), std::move(column)), candidates);
  const Term found = reduce(Reducer::kMax, matches, {matches->rank() - 1});
  return a.flag(3) ? ~found : found;
}

}  // namespace

void add_logic(Registry& ops) {
  ops.add("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", is_among);
  for (const auto& [name, comparison] : {std::pair<const char*, Comparison>{"eq", ir::eq},
                                         {"ne", ir::ne},
                                         {"lt", ir::lt},
                                         {"le", ir::le},
                                         {"gt", ir::gt},
                                         {"ge", ir::ge}}) {
    ops.add(cat(name, ".Tensor ", name, ".Scalar"),
            [f = comparison](const Args& a) { return compare(a, f); });
  }
  for (const Op op : {Op::kAnd, Op::kOr, Op::kXor}) {
    const std::string_view name = traits(op).name;
    ops.add(cat("logical_", name),
            [op](const Args& a) { return ir::apply(op, {truth(a, 0), truth(a, 1)}); });
    ops.add(
        cat("bitwise_", name, ".Tensor bitwise_", name, ".Scalar bitwise_", name, ".Scalar_Tensor"),
        [op](const Args& a) { return ir::apply(op, {a.operand(0), a.operand(1)}); });
  }
  ops.add("logical_not", [](const Args& a) { return ~truth(a, 0); });
  ops.add("bitwise_not", [](const Args& a) { return ~a.operand(0); });
  ops.add(
      "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor "
      "__lshift__.Tensor __lshift__.Scalar",
      [](const Args& a) { return ir::apply(Op::kShiftLeft, {a.operand(0), a.operand(1)}); });
  ops.add(
      "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar "
      "bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar",
      [](const Args& a) { return ir::apply(Op::kShiftRight, {a.operand(0), a.operand(1)}); });

  ops.add("isnan", [](const Args& a) { return test_float(a, ir::is_nan); });
  ops.add("isinf",
          [](const Args& a) { return test_float(a, [](Term x) { return eq(abs(x), kInf); }); });
  ops.add("isposinf",
          [](const Args& a) { return test_float(a, [](Term x) { return eq(x, kInf); }); });
  ops.add("isneginf",
          [](const Args& a) { return test_float(a, [](Term x) { return eq(x, -kInf); }); });
  ops.add("signbit", [](const Args& a) {
    const Term x = widen(a.tensor(0));
    return is_float(x->dtype) ? ir::apply(Op::kSignbit, {x}) : lt(x, 0);
  });

  ops.add("where.self", [](const Args& a) {
    return where(truth(a, 0), a.value(1, a.dtype()), a.value(2, a.dtype()));
  });
  ops.add("masked_fill.Scalar masked_fill.Tensor",
          [](const Args& a) { return where(truth(a, 1), a.value(2, a.dtype()), a.tensor(0)); });
  ops.add("maximum", [](const Args& a) { return maximum(a.operand(0), a.operand(1)); });
  ops.add("minimum", [](const Args& a) { return minimum(a.operand(0), a.operand(1)); });
  ops.add("fmax", [](const Args& a) { return ignoring_nan(a, Op::kMax); });
  ops.add("fmin", [](const Args& a) { return ignoring_nan(a, Op::kMin); });
  ops.add("clamp clamp.Tensor hardtanh clamp_min clamp_min.Tensor",
          [](const Args& a) { return clamp_between(a, 1, 2); });
  ops.add("clamp_max clamp_max.Tensor", [](const Args& a) { return clamp_between(a, 2, 1); });
  ops.add("heaviside", [](const Args& a) {
    const Term x = a.operand(0);
    return where(eq(x, 0), a.operand(1), cast(gt(x, 0), x->dtype));
  });
  ops.add("nan_to_num", nan_to_num);
  ops.add("triu", [](const Args& a) { return triangle(a, true); });
  ops.add("tril", [](const Args& a) { return triangle(a, false); });
}

}  // namespace kiln::aten
