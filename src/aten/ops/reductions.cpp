// Reductions and scans. Where an op has an overload without `dim`, that one reduces everything.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

std::vector<int> dims_at(const Args& a, size_t i) {
  const bool names_dims =
      a.at(i).kind == Argument::Kind::kList || a.at(i).kind == Argument::Kind::kInt;
  const int rank = a.tensor(0)->rank();
  return names_dims ? a.dims(i, rank) : dim_range(0, rank);
}

// Sums and products of booleans, where the result is boolean too, are "any" and "all".
Reducer for_type(Reducer reducer, DType dtype) {
  if (dtype != DType::kBool) return reducer;
  return reducer == Reducer::kSum ? Reducer::kMax
                                  : (reducer == Reducer::kProd ? Reducer::kMin : reducer);
}

Term reduce_operand(const Args& a, Reducer reducer) {
  return reduce(for_type(reducer, a.dtype()), a.operand(0), dims_at(a, 1));
}

Term any_or_all(const Args& a, Reducer reducer) {
  const Term x = a.value(0, DType::kBool);
  // Here an empty list means no dimension.
  const bool reduces_none = a.at(1).kind == Argument::Kind::kList && a.at(1).items.empty();
  return reduces_none ? x : reduce(reducer, x, dims_at(a, 1));
}

Results extreme_with_position(const Args& a, Reducer reducer) {
  Term x = at_least_1d(widen(a.tensor(0)));
  if (!a.has(1)) x = flatten(x);
  const int dim = a.has(1) ? a.dim(1, x->rank()) : 0;
  const Term extreme = reduce(reducer, x, {dim});
  return {extreme, position_of(x, extreme, dim)};
}

// The variance and the mean.
Results moments(const Args& a, bool takes_root) {
  // Where eager accumulates in float64, it neither overflows nor underflows.
  const Term x = a.rules().widens_to_float64 ? cast(a.tensor(0), DType::kF64) : a.operand(0);
  const std::vector<int> dims = dims_at(a, 1);
  const Term correction = a.has(2) ? a.value(2, x->dtype) : a.constant(x->dtype, 1);
  const Term freedom = maximum(0, ir::Operand(count_along(x, dims)) - correction);
  const Term variance = reduce(Reducer::kSquaredDeviations, x, dims) / freedom;
  return {takes_root ? sqrt(variance) : variance, mean(x, dims)};
}

Term log_sum_exp(const Args& a) {
  const Term x = a.operand(0);
  const std::vector<int> dims = dims_at(a, 1);
  const Term top = reduce(Reducer::kMax, x, dims);
  const Term shift = where(eq(abs(top), kInf), 0, top);
  return log(sum(exp(x - shift), dims)) + shift;
}

Term vector_norm(const Args& a) {
  const Term x = abs(a.operand(0));
  const double order = a.has(1) ? a.real(1) : 2;
  const std::vector<int> dims = dims_at(a, 2);
  if (order == 0) return sum(cast(ne(x, 0), x->dtype), dims);
  if (order == 1) return sum(x, dims);
  if (count_along(x, dims).is(1)) return x;
  if (order == 2) return sqrt(sum(x * x, dims));
  if (order == kInf) return maximum(0, reduce(Reducer::kMax, x, dims));
  if (order == -kInf) return reduce(Reducer::kMin, x, dims);
  return ir::apply(Op::kPow, {sum(ir::apply(Op::kPow, {x, order}), dims), 1 / order});
}

Term running(const Args& a, Reducer reducer) {
  Term x = a.operand(0);
  if (a.dtype() == DType::kF32 && a.rules().widens_to_float64) x = cast(x, DType::kF64);
  return scan(for_type(reducer, a.dtype()), x, a.dim(1, x->rank()));
}

// The running extreme, and the last position so far that had it.
Results running_extreme(const Args& a, Reducer reducer) {
  const Term x = at_least_1d(a.operand(0));
  const int dim = a.dim(1, x->rank());
  const Term extreme = scan(reducer, x, dim);
  return {extreme,
          scan(Reducer::kMax, where(eq(x, extreme) | is_nan(x), positions(x, dim), 0), dim)};
}

Term trace(const Args& a) {
  const Term x = a.operand(0);
  const Shape diagonal{sym::min(x->shape[0], x->shape[1])};
  const Expr own = a.indices(diagonal)[0];
  return sum(view(x, diagonal, {own, own}), {0});
}

// Each element adds one to its bin, which is found by eager's own arithmetic.
Term histogram(const Args& a) {
  const Term x = flatten(a.tensor(0));
  if (is_narrow_float(x->dtype) || !(a.real(2) < a.real(3)))
    throw Unsupported{"its range comes from the data, or its type is narrow"};
  const DType wide = is_float(x->dtype) ? x->dtype : DType::kI64;
  const Term value = cast(x, wide);
  const Term lo = a.value(2, wide);
  const Term hi = a.value(3, wide);
  const Expr bins = a.shape()[0];
  const Term is_counted = le(lo, value) & le(value, hi);
  const Term place = cast((where(is_counted, value, lo) - lo) * bins / (hi - lo), DType::kI64);
  const std::vector<ir::Indirect> places{{maximum(minimum(place, bins - 1), 0), bins}};
  return scatter(a.constant(wide, 0, {bins}), cast(is_counted, wide),
                 {indirect_variable(places, 0)}, places, Reducer::kSum);
}

}  // namespace

void add_reductions(Registry& ops) {
  ops.add("cummax", [](const Args& a) { return running_extreme(a, Reducer::kMax); });
  ops.add("cummin", [](const Args& a) { return running_extreme(a, Reducer::kMin); });
  ops.add("trace", trace);
  ops.add("sum sum.dim_IntList", [](const Args& a) { return reduce_operand(a, Reducer::kSum); });
  ops.add("prod prod.dim_int", [](const Args& a) { return reduce_operand(a, Reducer::kProd); });
  ops.add("amax max", [](const Args& a) { return reduce_operand(a, Reducer::kMax); });
  ops.add("amin min", [](const Args& a) { return reduce_operand(a, Reducer::kMin); });
  ops.add("aminmax", [](const Args& a) -> Results {
    return {reduce_operand(a, Reducer::kMin), reduce_operand(a, Reducer::kMax)};
  });
  ops.add("mean mean.dim", [](const Args& a) { return mean(a.parameter(0), dims_at(a, 1)); });
  ops.add("nansum", [](const Args& a) {
    const Term x = widen(a.tensor(0));
    return sum(widen(cast(where(is_nan(x), 0, x), a.dtype())), dims_at(a, 1));
  });
  ops.add("count_nonzero count_nonzero.dim_IntList", [](const Args& a) {
    return sum(cast(a.value(0, DType::kBool), DType::kI64), dims_at(a, 1));
  });
  ops.add("any any.dim any.dims _is_any_true",
          [](const Args& a) { return any_or_all(a, Reducer::kMax); });
  ops.add("all all.dim all.dims _is_all_true",
          [](const Args& a) { return any_or_all(a, Reducer::kMin); });
  ops.add("max.dim", [](const Args& a) { return extreme_with_position(a, Reducer::kMax); });
  ops.add("min.dim", [](const Args& a) { return extreme_with_position(a, Reducer::kMin); });
  ops.add("argmax", [](const Args& a) { return extreme_with_position(a, Reducer::kMax)[1]; });
  ops.add("argmin", [](const Args& a) { return extreme_with_position(a, Reducer::kMin)[1]; });
  ops.add("var.correction", [](const Args& a) { return moments(a, false)[0]; });
  ops.add("std.correction", [](const Args& a) { return moments(a, true)[0]; });
  ops.add("var_mean.correction", [](const Args& a) { return moments(a, false); });
  ops.add("std_mean.correction", [](const Args& a) { return moments(a, true); });
  ops.add("histc", histogram);
  ops.add("logsumexp", log_sum_exp);
  ops.add("linalg_vector_norm", vector_norm);
  ops.add("cumsum", [](const Args& a) { return running(a, Reducer::kSum); });
  ops.add("cumprod", [](const Args& a) { return running(a, Reducer::kProd); });
}

}  // namespace kiln::aten
