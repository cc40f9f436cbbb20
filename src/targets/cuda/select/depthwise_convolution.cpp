#include "targets/cuda/select/depthwise_convolution.h"

#include "loop/windows.h"
#include "select/convolution.h"

namespace kiln::cuda {
namespace {

// Each tap has a sum of its own. They become one kernel, which reads both operands once.
Term depthwise_weight(const HeavyOp& op) {
  const select::ConvolutionParameters given(op);
  const Term gradient = op.operand(Role::kGradient);
  const Shape& weight = op.tensor(Role::kWeight)->shape;
  const Term image = op.tensor(Role::kInput);
  const auto of_tap = [&](std::array<int64_t, 2> tap) {
    Exprs map = op.indices(gradient->shape);
    Exprs conditions;
    for (size_t dim = 0; dim < tap.size(); ++dim) {
      Expr& at = map[dim + 2];
      at = at * given.stride[dim] + tap[dim] * given.dilation[dim] - given.padding[dim];
      if (given.padding[dim] != 0)
        conditions.insert(conditions.end(), {at, image->shape[dim + 2] - 1 - at});
    }
    return sum(gradient * widen(view(image, gradient->shape, map, conditions)), {0, 2, 3});
  };
  std::vector<Term> rows(weight[2]->hint);
  std::vector<Term> taps(weight[3]->hint);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    for (int64_t column = 0; column < std::ssize(taps); ++column)
      taps[column] = of_tap({row, column});
    rows[row] = concat(taps, 3);
  }
  return reshape(concat(rows, 2), weight);
}

}  // namespace

bool is_depthwise(const HeavyOp& op) {
  const Shape& weight = op.tensor(Role::kWeight)->shape;
  return op.integer(0) > 1 && weight[0].is(op.integer(0)) && weight[1].is(1);
}

bool slides_windows(const HeavyOp& op) {
  const Shape& weight = op.tensor(Role::kWeight)->shape;
  return weight.size() == 4 && op.integer(1) == 0 && is_depthwise(op) &&
         weight.back()->hi <= loop::kWidestWindow;
}

Results depthwise_backward(const HeavyOp& op) {
  constexpr int64_t kMostTaps = 25;
  const Shape& weight = op.tensor(Role::kWeight)->shape;
  const Term for_input = convolve_backward_by_products(op)[0];
  if ((weight[2] * weight[3]).constant().value_or(kMostTaps + 1) > kMostTaps)
    return convolve_backward_by_library(op, for_input);
  return {for_input, depthwise_weight(op), bias_gradient(op)};
}

}  // namespace kiln::cuda
