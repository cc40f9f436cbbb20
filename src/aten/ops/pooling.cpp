// Maximum and average pooling over the last two or three dimensions. A small window is written
// out position by position, so that it fuses like any pointwise op; a large one is a reduction.
// Gradients are gathered from the windows that cover each input, which needs no atomics.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

constexpr int64_t kLargestUnrolledWindow = 27;

// A view's map, and the conditions under which it is inside its source.
struct Reach {
  Exprs map;
  Exprs conditions;
};

// For each result element, a value at every position of a window.
class Taps {
 public:
  // Given the result's indices and a position in the window.
  using Locate = std::function<Reach(const Exprs& index, const Exprs& position)>;

  Taps(const Args& a, Shape shape, const std::vector<int64_t>& window, const Locate& locate)
      : a_(a), result_(shape), shape_(std::move(shape)) {
    const Shape extents = a.context().constants(window);
    const int64_t count = element_count(a.context(), extents)->value;
    if (count > kLargestUnrolledWindow) shape_.insert(shape_.end(), extents.begin(), extents.end());
    const Exprs all = a.indices(shape_);
    const Exprs index(all.begin(), all.begin() + std::ssize(result_));
    if (count > kLargestUnrolledWindow) {
      reaches_.push_back(locate(index, {all.begin() + std::ssize(result_), all.end()}));
      return;
    }
    for (int64_t k = 0; k < count; ++k)
      reaches_.push_back(locate(index, unflatten(a.number(k), extents)));
  }

  // Reduces what `value` gives for each tap.
  Term fold(Reducer reducer, const std::function<Term(const Reach&)>& value) const {
    Term total = value(reaches_[0]);
    for (size_t k = 1; k < reaches_.size(); ++k)
      total = ir::apply(traits(reducer).combine, {total, value(reaches_[k])});
    return reshape(
        reduce(reducer, total, dim_range(static_cast<int>(result_.size()), total->rank())),
        result_);
  }

  Term read(Term x, const Reach& reach, ir::Scalar outside = {}) const {
    return view(x, shape_, reach.map, reach.conditions, outside);
  }

  // A value of the result's shape, at every tap.
  Term spread(Term x) const {
    Exprs map = a_.indices(shape_);
    map.resize(result_.size());
    return view(x, shape_, std::move(map));
  }

  const Shape& shape() const { return shape_; }

 private:
  const Args& a_;
  Shape result_;
  Shape shape_;
  std::vector<Reach> reaches_;
};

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
    return {a_, output_, window_, [&](const Exprs& index, const Exprs& position) {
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
    return {a_, input_, covering, [&](const Exprs& index, const Exprs& position) {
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

  // An input's position in its plane, which is what eager's indices count.
  Term plane_position(const Exprs& index, const Shape& shape) const {
    Expr flat = a_.number(0);
    for (int dim = leading_; dim < leading_ + rank_; ++dim) flat = flat * input_[dim] + index[dim];
    return a_.index_value(position_type(), flat, shape);
  }

  DType position_type() const {
    const Expr plane = element_count(a_.context(), std::span(input_).subspan(leading_));
    return plane->hi < INT32_MAX / 2 ? DType::kI32 : DType::kI64;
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
  const Pooling pooling(a, rank, 1, true, x->shape, a.shape());
  const Taps taps = pooling.forward();
  const auto element = [&](const Reach& reach) {
    return taps.read(x, reach, identity(Reducer::kMax, x->dtype));
  };
  const Term top = taps.fold(Reducer::kMax, element);
  // Eager picks the first maximum, but the last NaN. Negated, NaNs' positions come first.
  const Term choice = taps.fold(Reducer::kMin, [&](const Reach& reach) {
    const Term position = pooling.plane_position(reach.map, taps.shape());
    const Term inside = taps.read(a.constant(DType::kBool, 1, x->shape), reach);
    const Term never = ir::constant(*x->graph, position->dtype, x->device,
                                    identity(Reducer::kMin, position->dtype));
    const Term value = element(reach);
    return where(is_nan(value), ~position,
                 where(inside & eq(value, taps.spread(top)), position, never));
  });
  return {top, where(lt(choice, 0), ~choice, choice)};
}

Term max_pool_backward(const Args& a, int rank) {
  const Term gradient = a.operand(0);
  const Pooling pooling(a, rank, 2, true, a.shape(), gradient->shape);
  const Term chosen = cast(a.tensor(7), pooling.position_type());
  const Taps taps = pooling.backward();
  const Term own = pooling.plane_position(a.indices(taps.shape()), taps.shape());
  return taps.fold(Reducer::kSum, [&](const Reach& reach) {
    return where(eq(taps.read(chosen, reach), own), taps.read(gradient, reach), 0);
  });
}

Term average_pool(const Args& a, int rank) {
  const Term x = a.operand(0);
  const Pooling pooling(a, rank, 1, false, x->shape, a.shape());
  const Taps taps = pooling.forward();
  return taps.fold(Reducer::kSum, [&](const Reach& reach) { return taps.read(x, reach); }) /
         pooling.divisor(4, x->dtype);
}

Term average_pool_backward(const Args& a, int rank) {
  const Pooling pooling(a, rank, 2, false, a.shape(), a.tensor(0)->shape);
  const Term share = a.operand(0) / pooling.divisor(5, math_type(a.dtype()));
  const Taps taps = pooling.backward();
  return taps.fold(Reducer::kSum, [&](const Reach& reach) { return taps.read(share, reach); });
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
