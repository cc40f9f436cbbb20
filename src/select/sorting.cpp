// PyTorch sorts faster, and breaks ties in a way of its own unless told not to. So Kiln's kernel
// serves only where it spares a package the need for libtorch, or a small stable sort the cost of a
// call.
#include "select/sorting.h"

namespace kiln::select {

Results sort_by_kernel(const HeavyOp& op, int64_t longest_row, int64_t most_quick) {
  const bool is_quick =
      op.integer(2) != 0 && element_count(op.tensor(Role::kInput))->hint < most_quick;
  if (!op.purpose().is_for_package && !is_quick)
    throw Unsupported{"PyTorch sorts so many faster, or breaks ties in a way of its own"};
  const Term x = aten::at_least_1d(op.tensor(Role::kInput));
  const int dim = static_cast<int>(op.integer(0));
  const Shape shape = op.shape().empty() ? x->shape : op.shape();
  if (x->shape[dim]->hint > longest_row)
    throw Unsupported{"its rows are too long for one block of threads"};
  std::vector<int> order = aten::dim_range(0, x->rank());
  std::swap(order[dim], order.back());
  Shape moved = shape;
  std::swap(moved[dim], moved.back());
  const Expr rows = element_count(op.context(), std::span(moved).first(moved.size() - 1));

  const Term keys = reshape(permute(is_float(x->dtype) ? widen(x) : cast(x, DType::kI64), order),
                            {rows, x->shape[dim]});
  TensorType type = library_result(keys, {rows, shape[dim]}, std::array{0, 1});
  type.dtype = DType::kI64;
  const Term chosen =
      op.call_kernel({contiguous_operand(keys), op.flag_argument(op.integer(1) != 0)}, {type})[0];

  const std::vector<ir::Indirect> places{{permute(reshape(chosen, moved), order), x->shape[dim]}};
  Exprs map = op.indices(shape);
  map[dim] = indirect_variable(places, 0);
  return {gather(x, shape, std::move(map), places), places[0].index};
}

}  // namespace kiln::select
