// The sizes of what factories, pointwise ops, reductions and products give.
#include <algorithm>
#include <cmath>

#include "capture/shape_rules.h"

namespace kiln::capture {
namespace {

using Kind = Argument::Kind;

Shapes like_first(ShapeArgs& a) { return Shapes(a.result_count(), a.sizes(0)); }

// Along one dimension, over operands of one shape.
Shapes all_alike(ShapeArgs& a) {
  for (const Geometry& operand : a.operands()) a.same(operand.sizes, a.sizes(0));
  return like_first(a);
}

SizeRule given_at(size_t position) {
  return [position](ShapeArgs& a) {
    a.let_all_vary();
    return a.list(position);
  };
}

// A step such as -1.0 only makes the elements floats.
int64_t whole_step(ShapeArgs& a) {
  if (a.at(2).kind != Kind::kFloat) return a.integer(2);
  const auto step = std::bit_cast<double>(a.pin(a.at(2).expr)->value);
  if (step != std::trunc(step) || std::abs(step) > kLargestInteger) throw NoRule();
  return static_cast<int64_t>(step);
}

Shapes arange(ShapeArgs& a) {
  const bool has_start = a.at(1).expr && a.at(1).kind != Kind::kBool;
  const bool has_step = has_start && a.at(2).expr;
  const Expr start = has_start ? a.size(0) : a.number(0);
  const Expr distance = a.size(has_start ? 1 : 0) - start;
  const int64_t step = has_step ? whole_step(a) : 1;
  return Shape{step > 0 ? ceil_div(distance, step) : ceil_div(-distance, -step)};
}

// The dimensions are at `position`, and the flag that keeps them `further` on.
SizeRule reduction(size_t position, size_t further = 1) {
  return [=](ShapeArgs& a) {
    const Shape& sizes = a.sizes(0);
    const std::vector<int64_t> dims = a.integers(position);
    const bool keeps = a.at(position + further).kind == Kind::kBool && a.flag(position + further);
    Shape result;
    for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
      const bool is_reduced = dims.empty() || std::ranges::count(dims, dim) != 0 ||
                              std::ranges::count(dims, dim - std::ssize(sizes)) != 0;
      if (!is_reduced || keeps) result.push_back(is_reduced ? a.number(1) : sizes[dim]);
    }
    return Shapes(a.result_count(), result);
  };
}

Shapes extreme(ShapeArgs& a) { return a.is_tensor(1) ? pointwise(a) : reduction(1)(a); }

// Of matrices, batches of them, or a matrix and a vector.
Shape product(ShapeArgs& a, size_t first) {
  const Shape& left = a.sizes(first);
  const Shape& right = a.sizes(first + 1);
  Shape result(left.begin(), left.end() - 1);
  a.same(left.back(), right[right.size() > 1 ? right.size() - 2 : 0]);
  if (right.size() == 3) a.same(left[0], right[0]);
  if (right.size() > 1) result.push_back(right.back());
  return result;
}

Shape added_product(ShapeArgs& a) {
  Shape result = product(a, 1);
  a.fits(a.sizes(0), result);
  return result;
}

Shape grouped_product(ShapeArgs& a) {
  const Shape& left = a.sizes(0);
  const Shape& right = a.sizes(1);
  a.same(left.back(), right[right.size() - 2]);
  const Expr groups = a.has(2) ? a.sizes(2)[0] : left[0];
  for (size_t k = 0; k < 2; ++k) {
    if (a.rank(k) == 3) a.same(a.sizes(k)[0], groups);
    // Eager wants rows of whole 16-byte words, and pads those of the result.
    a.pin(std::span(a.geometry(k).strides).last(2));
  }
  Shape result{left[left.size() - 2], a.pin(right.back())};
  if (left.size() == right.size()) result.insert(result.begin(), groups);
  return result;
}

// Each result is so many times as wide as the state, which is argument `state`.
Shapes cell(ShapeArgs& a, size_t state, std::initializer_list<int64_t> widths) {
  const Expr rows = a.sizes(state)[0];
  for (const Geometry& operand : a.operands()) {
    a.pin(operand.sizes.back());
    if (operand.rank() == 2) a.same(operand.sizes[0], rows);
  }
  Shapes results;
  results.reserve(widths.size());
  for (const int64_t width : widths) results.push_back({rows, a.pin(a.sizes(state)[1]) * width});
  return results;
}

Shapes for_each_item(ShapeArgs& a) {
  a.let_all_vary();
  Shapes results(a.result_count());
  for (size_t i = 0; i < a.count(); ++i) {
    const std::vector<Argument>& items = a.at(i).items;
    for (size_t k = 0; k < std::min(items.size(), results.size()); ++k) {
      if (items[k].kind == Kind::kTensor)
        results[k] = a.broadcast(results[k], a.geometry(items[k]).sizes);
    }
  }
  return results;
}

// The last operands are broadcast to the first, and the result may be reduced.
SizeRule loss(size_t reduction) {
  return [reduction](ShapeArgs& a) {
    Shape all;
    for (const Geometry& operand : a.operands()) all = a.broadcast(all, operand.sizes);
    return a.integer(reduction) == 0 ? all : Shape();
  };
}

Shapes with_fixed_numbers(ShapeArgs& a) {
  a.pin_other_numbers();
  return pointwise(a);
}

Rules<SizeRule> make_rules() {
  Rules<SizeRule> rules;
  rules.add("empty zeros ones full rand randn empty_strided empty_permuted _efficientzerotensor",
            given_at(0));
  rules.add("new_empty new_zeros new_ones new_full new_empty_strided", given_at(1));
  rules.add("randint",
            [](ShapeArgs& a) { return given_at(a.at(1).kind == Kind::kList ? 1 : 2)(a); });
  rules.add("randperm", [](ShapeArgs& a) { return Shape{a.size(0)}; });
  rules.add("scalar_tensor", pointwise);
  rules.add("arange", arange);
  rules.add("linspace", [](ShapeArgs& a) { return Shape{a.size(2)}; });
  rules.add("eye", [](ShapeArgs& a) { return Shape{a.size(0), a.size(a.at(1).expr ? 1 : 0)}; });

  rules.add(
      "_to_copy clone lift_fresh_copy empty_like zeros_like ones_like rand_like randn_like "
      "randint_like zero bernoulli uniform native_dropout _softmax _safe_softmax _log_softmax "
      "cumsum cumprod cummax cummin logcumsumexp sort flip hardswish",
      like_first);
  rules.add("channel_shuffle",
            [](ShapeArgs& a) { return replaced(a.sizes(0), 1, {a.pin(a.sizes(0)[1])}); });
  rules.add("full_like fill tril triu roll", [](ShapeArgs& a) {
    a.let_vary(1);
    return like_first(a);
  });
  rules.add("copy", [](ShapeArgs& a) {
    if (a.is_tensor(1)) a.fits(a.sizes(1), a.sizes(0));
    a.let_vary(1);
    return a.sizes(0);
  });
  rules.add("_softmax_backward_data _log_softmax_backward_data", all_alike);
  rules.add("rsub true_divide floor_divide masked_fill complex polar", pointwise);
  // Lowerings choose a formula by these ops' numbers, or eager checks their range.
  rules.add(
      "pow softplus softshrink hardshrink hardtanh elu celu leaky_relu threshold logit round "
      "_prelu_kernel _prelu_kernel_backward elu_backward hardshrink_backward hardsigmoid_backward "
      "hardswish_backward hardtanh_backward leaky_relu_backward mish_backward softplus_backward "
      "softshrink_backward mse_loss_backward huber_loss_backward smooth_l1_loss_backward "
      "soft_margin_loss_backward binary_cross_entropy_backward native_dropout_backward",
      with_fixed_numbers);
  rules.add("log_sigmoid_forward", [](ShapeArgs& a) {
    return a.example(1).is_empty() && !a.example(0).is_empty() ? a.sizes(0) : like_first(a);
  });
  rules.add("log_sigmoid_backward",
            [](ShapeArgs& a) { return a.broadcast(a.sizes(0), a.sizes(1)); });
  rules.add("_foreach", for_each_item);
  rules.add("_foreach_pow", [](ShapeArgs& a) {
    a.pin_other_numbers();
    return for_each_item(a);
  });
  rules.add(
      "_foreach_norm _foreach_max _foreach_powsum histc _assert_async _is_all_true _is_any_true",
      [](ShapeArgs&) { return Shapes(); });

  rules.add("sum nansum mean prod amax amin aminmax argmax argmin all any logsumexp count_nonzero",
            reduction(1));
  rules.add("max min", extreme);
  rules.add("var std var_mean std_mean", reduction(1, 2));
  rules.add("linalg_vector_norm", reduction(2));
  rules.add("topk", [](ShapeArgs& a) {
    const int dim = a.dim(2, a.rank(0));
    a.require(at_most(a.size(1), a.sizes(0)[dim]));
    return Shapes(2, replaced(a.sizes(0), dim, {a.size(1)}));
  });
  rules.add("mse_loss huber_loss smooth_l1_loss soft_margin_loss", loss(2));
  rules.add("binary_cross_entropy", loss(3));
  rules.add("binary_cross_entropy_with_logits", loss(4));

  rules.add("mm bmm mv dot vdot", [](ShapeArgs& a) { return product(a, 0); });
  rules.add("addmm baddbmm addmv", added_product);
  rules.add("_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu",
            [](ShapeArgs& a) {
              a.pin_tensors({1, 2, 3});
              a.pin(a.sizes(0).back());
              return Shape{a.sizes(0)[0], a.example(0).sizes[1]};
            });
  rules.add("recur", [](ShapeArgs& a) {
    const Shape state{a.sizes(0)[1], a.sizes(1)[1]};
    a.same(a.sizes(3), state);
    a.same(a.sizes(4), state);
    return Shapes{{a.sizes(0)[0], state[0], state[1]}, state};
  });
  rules.add("begin_if begin_while next_block end_blocks", [](ShapeArgs& a) {
    Shapes results;
    results.reserve(a.result_count());
    for (size_t k = 0; k < a.result_count(); ++k) results.push_back(a.operands()[k].sizes);
    return results;
  });
  rules.add("_grouped_mm", grouped_product);
  rules.add("_thnn_fused_lstm_cell", [](ShapeArgs& a) { return cell(a, 2, {1, 1, 4}); });
  rules.add("_thnn_fused_lstm_cell_backward_impl", [](ShapeArgs& a) { return cell(a, 2, {4, 1}); });
  rules.add("_thnn_fused_gru_cell", [](ShapeArgs& a) { return cell(a, 2, {1, 5}); });
  rules.add("_thnn_fused_gru_cell_backward", [](ShapeArgs& a) { return cell(a, 0, {3, 3, 1}); });
  add_indexing_rules(rules);
  add_layer_rules(rules);
  return rules;
}

}  // namespace

Shapes pointwise(ShapeArgs& a) {
  a.let_all_vary();
  Shape result;
  for (const Geometry& operand : a.operands()) result = a.broadcast(result, operand.sizes);
  return Shapes(a.result_count(), result);
}

const Rules<SizeRule>& size_rules() {
  static const Rules<SizeRule> rules = make_rules();
  return rules;
}

}  // namespace kiln::capture
