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

// Applies the `reduction` argument to each element's loss.
Term reduced(const Args& a, Term losses, size_t reduction) {
  if (a.integer(reduction) == kEach) return losses;
  const std::vector<int> all = dim_range(0, losses->rank());
  return a.integer(reduction) == kMean ? mean(losses, all) : sum(losses, all);
}

// The chain rule, for a backward op whose first argument is the gradient of the reduced loss.
Term chained(const Args& a, Term slopes, size_t reduction) {
  const Term each = slopes * a.operand(0);
  return a.integer(reduction) == kMean ? each / element_count(a.tensor(1)) : each;
}

Term error(const Args& a, size_t input) { return a.operand(input) - a.operand(input + 1); }

Term optional(const Args& a, size_t i) { return a.has(i) ? a.operand(i) : Term(); }

Term smooth_l1(const Args& a) {
  const Term distance = abs(error(a, 0));
  const Term beta = a.parameter(3);
  return reduced(
      a, where(lt(distance, beta), 0.5 * distance * distance / beta, distance - 0.5 * beta), 2);
}

Term smooth_l1_backward(const Args& a) {
  const Term x = error(a, 1);
  return chained(
      a, where(le(x, -a.parameter(4)), -1, where(ge(x, a.parameter(4)), 1, x / a.parameter(4))), 3);
}

Term huber(const Args& a) {
  const Term distance = abs(error(a, 0));
  const Term delta = a.parameter(3);
  return reduced(
      a, where(lt(distance, delta), 0.5 * distance * distance, delta * (distance - 0.5 * delta)),
      2);
}

Term binary_cross_entropy(const Args& a) {
  const auto probability = [](Term x) { return checked(x, ge(x, 0) & le(x, 1)); };
  const Term x = probability(a.operand(0));
  const Term target = probability(reshape(a.operand(1), x->shape));
  const Term losses = (target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100);
  return reduced(a, scaled(losses, optional(a, 2)), 3);
}

Term binary_cross_entropy_backward(const Args& a) {
  const Term x = a.operand(1);
  const Term slopes = (x - reshape(a.operand(2), x->shape)) / maximum((1 - x) * x, 1e-12F);
  return chained(a, scaled(slopes, optional(a, 3)), 4);
}

Term binary_cross_entropy_with_logits(const Args& a) {
  const Term x = a.operand(0);
  const Term target = a.operand(1);
  Term log_sigmoid = minimum(0, x) - log1p(exp(-abs(x)));
  if (a.has(3)) log_sigmoid = log_sigmoid * ((a.operand(3) - 1) * target + 1);
  return reduced(a, scaled((1 - target) * x - log_sigmoid, optional(a, 2)), 4);
}

Term soft_margin_backward(const Args& a) {
  const Term z = exp(-a.operand(2) * a.operand(1));
  return chained(a, -a.operand(2) * z / (1 + z), 3);
}

}  // namespace

void add_losses(Registry& ops) {
  ops.add("mse_loss", [](const Args& a) { return reduced(a, square(error(a, 0)), 2); });
  ops.add("mse_loss_backward", [](const Args& a) { return chained(a, 2 * error(a, 1), 3); });
  ops.add("smooth_l1_loss", smooth_l1);
  ops.add("smooth_l1_loss_backward", smooth_l1_backward);
  ops.add("huber_loss", huber);
  ops.add("huber_loss_backward", [](const Args& a) {
    return chained(a, clamp(error(a, 1), -a.parameter(4), a.parameter(4)), 3);
  });
  ops.add("binary_cross_entropy", binary_cross_entropy);
  ops.add("binary_cross_entropy_backward", binary_cross_entropy_backward);
  ops.add("binary_cross_entropy_with_logits", binary_cross_entropy_with_logits);
  ops.add("soft_margin_loss",
          [](const Args& a) { return reduced(a, log1p(exp(-a.operand(0) * a.operand(1))), 2); });
  ops.add("soft_margin_loss_backward", soft_margin_backward);
  ops.add("nll_loss_forward nll_loss2d_forward", nll_loss);
  ops.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
}

}  // namespace kiln::aten
