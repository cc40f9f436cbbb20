// Loss functions and their gradients.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

// The values of PyTorch's `reduction` argument.
constexpr int64_t kEach = 0;
constexpr int64_t kMean = 1;

// The targets of a negative log-likelihood, with a dimension of size one where the classes are.
struct Targets {
  // `first` is the position of the input, which the target, weight, reduction and ignored index
  // follow.
  Targets(const Args& a, size_t first) : input(a.tensor(first)), dim(input->rank() == 1 ? 0 : 1) {
    Shape shape = input->shape;
    shape[dim] = a.number(1);
    const Term given = reshape(a.value(first + 1, DType::kI64), std::move(shape));
    is_counted = ne(given, a.size(first + 4));
    index = where(is_counted, given, 0);
    const DType dtype = math_type(input->dtype);
    weight = a.has(first + 2) ? pick(a, along(a.value(first + 2, dtype), dim, input->rank()))
                              : a.constant(dtype, 1);
  }

  // The element of each target's class.
  Term pick(const Args& a, Term x) const {
    const std::vector<ir::Indirect> indirect{{index, input->shape[dim]}};
    Exprs map = a.indices(index->shape);
    map[dim] = indirect_variable(indirect, 0);
    return gather(broadcast(x, input->shape), index->shape, std::move(map), indirect);
  }

  Term input;
  int dim;
  Term is_counted;
  Term index;
  Term weight;
};

Results nll_loss(const Args& a) {
  const Targets targets(a, 0);
  const Term losses =
      where(targets.is_counted, -(widen(targets.pick(a, targets.input)) * targets.weight), 0);
  const std::vector<int> all = dim_range(0, losses->rank());
  const Term total_weight = sum(where(targets.is_counted, targets.weight, 0), all);
  if (a.integer(3) == kEach)
    return {losses, losses->rank() == 1 ? total_weight : a.constant(a.dtype(1), 0)};
  return {a.integer(3) == kMean ? sum(losses, all) / total_weight : sum(losses, all), total_weight};
}

Term nll_loss_backward(const Args& a) {
  const Targets targets(a, 1);
  Term gradient = a.operand(0);
  if (gradient->rank() > 0) gradient = reshape(gradient, targets.index->shape);
  if (a.integer(4) == kMean) gradient = gradient / a.operand(6);
  const Term each = where(targets.is_counted, -(gradient * targets.weight), 0);
  // Narrow positions keep the comparison at the width of the floats.
  const DType dtype = a.shape()[targets.dim]->hi <= INT32_MAX ? DType::kI32 : DType::kI64;
  return where(eq(positions(targets.input, targets.dim, dtype), cast(targets.index, dtype)), each,
               0);
}

}  // namespace

void add_losses(Registry& ops) {
  ops.add("nll_loss_forward nll_loss2d_forward", nll_loss);
  ops.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
}

}  // namespace kiln::aten
