// Maximum and average pooling over the last two or three dimensions. Gradients are gathered from
// the windows that cover each input, which needs no atomics.
#include "aten/compose.h"
#include "aten/taps.h"

namespace kiln::aten {
namespace {

class Pooling {
 public:
  // The window, stride and padding are the arguments from `first` on.
  Pooling(const Args& a, int rank, size_t first, bool dilates, Shape input, Shape output)
      : a_(a),
        rank_(rank),
        leading_(static_cast<int>(input.size()) - rank),
        input_(std::move(input)),
        output_(std::move(output)),
        window_(a.integers(first, rank)),
        stride_(a.sizes(first + 1).empty() ? window_ : a.integers(first + 1, rank)),
        padding_(a.integers(first + 2, rank)),
        dilation_(dilates ? a.integers(first + 3, rank) : std::vector<int64_t>(rank, 1)) {}

  // The inputs that each output reads.
  Taps forward() const {
    return {a_, output_, a_.context().constants(window_),
            [&](const Exprs& index, const Exprs& position) {
              Reach reach{index};
              for (int k = 0; k < rank_; ++k) {
                Expr& at = reach.map[leading_ + k];
                at = at * stride_[k] + position[k] * dilation_[k] - padding_[k];
                reach.conditions.insert(reach.conditions.end(),
                                        {at, input_[leading_ + k] - 1 - at});
              }
              return reach;
            }};
  }

  // The outputs whose windows span each input.
  Taps backward() const {
    std::vector<int64_t> covering;
    covering.reserve(rank_);
    for (int k = 0; k < rank_; ++k) covering.push_back((span(k) + stride_[k] - 1) / stride_[k]);
    return {a_, input_, a_.context().constants(covering),
            [&](const Exprs& index, const Exprs& position) {
              Reach reach{index};
              for (int k = 0; k < rank_; ++k) {
                const Expr padded = index[leading_ + k] + padding_[k];
                // In eager's order, the earliest window first.
                const Expr back = -position[k] + (covering[k] - 1);
                const Expr at = reach.map[leading_ + k] = padded / stride_[k] - back;
                const Expr into_window = padded % stride_[k] + back * stride_[k];
                reach.conditions.insert(reach.conditions.end(), {at, output_[leading_ + k] - 1 - at,
                                                                 -into_window + (span(k) - 1)});
              }
              return reach;
            }};
  }

  // What each output's sum is divided by; `counts_padding` and the override follow `ceil_mode`.
  Term divisor(size_t ceil_mode, DType dtype) const {
    if (a_.has(ceil_mode + 2)) return a_.value(ceil_mode + 2, dtype);
    const Exprs index = a_.indices(output_);
    Expr count = a_.number(1);
    for (int k = 0; k < rank_; ++k) {
      const Expr start = index[leading_ + k] * stride_[k] - padding_[k];
      const int64_t margin = a_.flag(ceil_mode + 1) ? padding_[k] : 0;
      count = count * (sym::min(start + window_[k], input_[leading_ + k] + margin) -
                       sym::max(start, a_.number(-margin)));
    }
    return a_.index_value(dtype, count, output_);
  }

 private:
  int64_t span(int k) const { return (window_[k] - 1) * dilation_[k] + 1; }

  const Args& a_;
  int rank_;
  int leading_;
  Shape input_;
  Shape output_;
  std::vector<int64_t> window_;
  std::vector<int64_t> stride_;
  std::vector<int64_t> padding_;
  std::vector<int64_t> dilation_;
};

Results max_pool(const Args& a, int rank) {
  const Term x = widen(a.tensor(0));
  return Pooling(a, rank, 1, true, x->shape, a.shape()).forward().pick_maximum(x, rank);
}

Term max_pool_backward(const Args& a, int rank) {
  const Term gradient = a.operand(0);
  return Pooling(a, rank, 2, true, a.shape(), gradient->shape)
      .backward()
      .sum_where_picked(gradient, a.tensor(7), rank);
}

Term average_pool(const Args& a, int rank) {
  const Term x = a.operand(0);
  const Pooling pooling(a, rank, 1, false, x->shape, a.shape());
  return pooling.forward().sum(x) / pooling.divisor(4, x->dtype);
}

Term average_pool_backward(const Args& a, int rank) {
  const Pooling pooling(a, rank, 2, false, a.shape(), a.tensor(0)->shape);
  const Term share = a.operand(0) / pooling.divisor(5, math_type(a.dtype()));
  return pooling.backward().sum(share);
}

}  // namespace

void add_pooling(Registry& ops) {
  for (const int rank : {2, 3}) {
    ops.add(cat("max_pool", rank, "d_with_indices"),
            [rank](const Args& a) { return max_pool(a, rank); });
    ops.add(cat("max_pool", rank, "d_with_indices_backward"),
            [rank](const Args& a) { return max_pool_backward(a, rank); });
    ops.add(cat("avg_pool", rank, 'd'), [rank](const Args& a) { return average_pool(a, rank); });
    ops.add(cat("avg_pool", rank, "d_backward"),
            [rank](const Args& a) { return average_pool_backward(a, rank); });
  }
}

}  // namespace kiln::aten
