#include "select/sorting.h"

namespace kiln::select {

Results sort_by_rows(const HeavyOp& op, const RankRows& rank_rows) {
  const Term x = aten::at_least_1d(op.tensor(Role::kInput));
  const int dim = static_cast<int>(op.integer(0));
  const Shape shape = op.shape().empty() ? x->shape : op.shape();
  std::vector<int> order = aten::dim_range(0, x->rank());
  std::swap(order[dim], order.back());
  Shape moved = shape;
  std::swap(moved[dim], moved.back());
  const Expr rows = element_count(op.context(), std::span(moved).first(moved.size() - 1));

  const Term keys = reshape(permute(is_float(x->dtype) ? widen(x) : cast(x, DType::kI64), order),
                            {rows, x->shape[dim]});
  TensorType type = library_result(keys, {rows, shape[dim]}, std::array{0, 1});
  type.dtype = DType::kI64;
  const Term chosen = rank_rows(contiguous_operand(keys), type);

  const std::vector<ir::Indirect> places{{permute(reshape(chosen, moved), order), x->shape[dim]}};
  Exprs map = op.indices(shape);
  map[dim] = indirect_variable(places, 0);
  return {gather(x, shape, std::move(map), places), places[0].index};
}

}  // namespace kiln::select
