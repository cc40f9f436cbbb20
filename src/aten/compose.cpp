#include "aten/compose.h"

#include <algorithm>
#include <numeric>

namespace kiln::aten {

Term sign(Term x) {
  if (x->dtype == DType::kBool) return x;
  return cast(gt(x, 0), x->dtype) - cast(lt(x, 0), x->dtype);
}

std::vector<int> dim_range(int begin, int end) {
  std::vector<int> dims(std::max(end - begin, 0));
  std::iota(dims.begin(), dims.end(), begin);
  return dims;
}

Expr count_along(Term x, const std::vector<int>& dims) {
  Expr count = context_of(x).constant(1);
  for (const int dim : dims) count = count * x->shape[dim];
  return count;
}

Term mean(Term x, const std::vector<int>& dims) { return sum(x, dims) / count_along(x, dims); }

Term position_of(Term x, Term extreme, int dim) {
  const Expr size = x->shape[dim];
  const DType dtype = size->hi <= INT32_MAX ? DType::kI32 : DType::kI64;
  const Term matches = is_float(x->dtype) ? eq(x, extreme) | is_nan(x) : eq(x, extreme);
  return cast(reduce(Reducer::kMin, where(matches, positions(x, dim, dtype), size - 1), {dim}),
              DType::kI64);
}

Term at_least_1d(Term x) { return x->rank() == 0 ? reshape(x, {context_of(x).constant(1)}) : x; }

Term along(Term x, int dim, int rank) {
  Shape shape(rank, context_of(x).constant(1));
  shape[dim] = element_count(x);
  return reshape(x, std::move(shape));
}

Term wrap_index(Term index, Expr size) {
  index = cast(index, DType::kI64);
  return where(lt(index, 0), index + ir::Operand(size), index);
}

DType scatter_sum_type(const Args& a, DType dtype) {
  if (!is_float(dtype)) return a.targets_gpu() && bytes_of(dtype) < 4 ? DType::kI32 : dtype;
  if (!a.targets_gpu()) return math_type(dtype);
  if (a.settings().deterministic) throw Unsupported{"deterministic algorithms are on"};
  // Atomic additions come in any order. In float64 the order no longer shows in the rounded sum.
  return DType::kF64;
}

Term scatter_add(const Args& a, Term base, Term updates, Exprs map,
                 const std::vector<ir::Indirect>& indirect) {
  const DType wide = base->dtype == DType::kBool ? DType::kI32 : scatter_sum_type(a, base->dtype);
  return cast(scatter(cast(base, wide), cast(updates, wide), std::move(map), indirect, true),
              base->dtype);
}

Argument library_operand(Term x, Exprs strides) {
  Layout layout{x->shape, strides, context_of(x).constant(0)};
  return {.kind = Argument::Kind::kTensor,
          .number = copy(x, std::move(strides), false)->id,
          .layout = std::move(layout)};
}

TensorType library_result(Term like, Shape shape, std::span<const int> order) {
  Exprs strides = dense_strides(shape, order);
  return {like->dtype,
          like->device,
          {std::move(shape), std::move(strides), context_of(like).constant(0)}};
}

}  // namespace kiln::aten
