// PyTorch sorts faster, and breaks ties in a way of its own, so Kiln's kernel serves only
// where it spares a package the need for libtorch.
#include <algorithm>

#include "aten/compose.h"
#include "ir/kernel_calls.h"

namespace kiln::aten {
namespace {

constexpr int64_t kLongestRowOnGpu = 1 << 18;

// `dim_at` and `order_at` are the positions of the dimension, and of whether the largest come
// first.
Results select(const Args& a, size_t dim_at, size_t order_at) {
  if (!a.settings().is_for_package)
    throw Unsupported{"only a package has a kernel of its own for it"};
  const Term x = at_least_1d(a.tensor(0));
  const int dim = a.dim(dim_at, x->rank());
  const Shape shape = a.shape().empty() ? x->shape : a.shape();
  if (a.targets_gpu() && x->shape[dim]->hint > kLongestRowOnGpu)
    throw Unsupported{"its rows are too long for one block of threads"};
  std::vector<int> order = dim_range(0, x->rank());
  std::swap(order[dim], order.back());
  Shape moved = shape;
  std::swap(moved[dim], moved.back());
  const Expr rows = element_count(a.context(), std::span(moved).first(moved.size() - 1));

  const Term keys = reshape(permute(is_float(x->dtype) ? widen(x) : cast(x, DType::kI64), order),
                            {rows, x->shape[dim]});
  TensorType type = library_result(keys, {rows, shape[dim]}, std::array{0, 1});
  type.dtype = DType::kI64;
  const Term chosen = a.importer().emit_call(
      {.name = std::string(ir::kSelect),
       .arguments = {contiguous_operand(keys),
                     {.kind = Argument::Kind::kBool, .expr = a.number(a.flag(order_at) ? 1 : 0)}},
       .borrows = true,
       .writes_out = true},
      {type})[0];

  const std::vector<ir::Indirect> places{{permute(reshape(chosen, moved), order), x->shape[dim]}};
  Exprs map = a.indices(shape);
  map[dim] = indirect_variable(places, 0);
  return {gather(x, shape, std::move(map), places), places[0].index};
}

}  // namespace

void add_sorting(Registry& ops) {
  ops.add("sort", [](const Args& a) { return select(a, 1, 2); });
  ops.add("sort.stable topk", [](const Args& a) { return select(a, 2, 3); });
  ops.add_library("sort sort.stable topk");
}

}  // namespace kiln::aten
