#include "select/modified_attention.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "aten/compose.h"
#include "select/wide_uses.h"

namespace kiln::select {
namespace {

using ir::Node;
using ir::Op;
using ir::Prim;
using ir::Role;

const Node* left_of(const Node* product) { return operand_in_role(*product, Role::kLeft); }
const Node* right_of(const Node* product) { return operand_in_role(*product, Role::kRight); }

bool converts_floats(const Node* node) {
  return node->applies(Op::kCast) && is_float(node->operands[0]->dtype) && is_float(node->dtype) &&
         !is_float8(node->dtype);
}

std::optional<double> constant_in(const Node* value) {
  const Node* source = ir::unmoved_source(value);
  if (converts_floats(source)) {
    const std::optional<double> given = constant_in(source->operands[0]);
    return given ? std::optional(ir::Scalar::of_real(source->dtype, *given).real()) : given;
  }
  if (source->prim != Prim::kConstant || !is_float(source->dtype)) return std::nullopt;
  return source->scalar.real();
}

Reading operand_of(const Reading& pointwise, int k) {
  return follow_moves(pointwise.source->operands[k], pointwise.index);
}

// A value as a multiple of another, whatever was rounded on the way.
struct Multiple {
  explicit Multiple(Reading value) : of(std::move(value)) {
    for (;; of = operand_of(of, 0)) {
      const bool divides = of.source->applies(Op::kDiv);
      const bool scales = divides || of.source->applies(Op::kMul);
      if (const auto number = scales ? constant_in(of.source->operands[1]) : std::nullopt) {
        factor = divides ? factor / *number : factor * *number;
      } else if (!converts_floats(of.source)) {
        return;
      } else if (is_half(of.source->dtype)) {
        narrowed_to = of.source->dtype;
      }
    }
  }

  Reading of;
  double factor = 1;
  std::optional<DType> narrowed_to;
};

// The makers of all that has as many elements, and that the value is computed from one by one.
void collect_sources(const Node* value, std::set<const Node*>& found) {
  const bool is_elementwise =
      value->prim == Prim::kPointwise || value->prim == Prim::kCopy || value->is_plain_view();
  if (!found.insert(maker_of(value)).second || !is_elementwise || value->is_softmax) return;
  for (const Node* operand : value->operands) {
    if (element_count(operand) == element_count(value)) collect_sources(operand, found);
  }
}

bool comes_from(const Node* value, const Node* source) {
  std::set<const Node*> found;
  collect_sources(value, found);
  return found.contains(maker_of(source));
}

class Search {
 public:
  Search(const Node& weights, const std::vector<const Node*>& products)
      : weights_(weights), products_(products) {
    Shape& shape = found_.shape = weights.shape;
    if (shape.size() == 3) shape.insert(shape.begin(), context_of(&weights).constant(1));
    const Exprs index =
        ir::dim_variables(context_of(&weights), {shape[0] * shape[1], shape[2], shape[3]});
    head_ = index[0], query_ = index[1], key_ = index[2];
    found_.is_safe = weights.weighs_attention;
    own_weight_ = {&weights, weights.rank() == 3
                                 ? index
                                 : Exprs{head_ / shape[1], head_ % shape[1], query_, key_}};
  }

  std::optional<ModifiedAttention> run() {
    // The weights are exp(x - peak) * (1 / total), which the safe form then chooses from.
    const Node* plain = found_.is_safe ? weights_.operands[2] : &weights_;
    const Node* peak = ir::unmoved_source(plain->operands[0]->operands[0]->operands[1]);
    if (peak->prim != Prim::kReduce || peak->dims != std::vector{weights_.rank() - 1})
      return std::nullopt;
    find_mask(peak->operands[0]);
    found_.result =
        find([&](const Node* own) { return reads_weights(left_of(own), query_, key_); });
    if (found_.result == nullptr) return std::nullopt;
    std::set<const Node*> sources;
    collect_sources(found_.modified, sources);
    const auto scores = std::ranges::find_if(products_, [&](const Node* own) {
      return sources.contains(maker_of(own)) && spans(own, found_.shape[2], found_.shape[3]);
    });
    if (scores == products_.end()) return std::nullopt;
    found_.scores = *scores;
    for (const auto& node : weights_.graph->nodes()) {
      if (node->is_softmax && node->applies(Op::kMul) && node->shape == weights_.shape &&
          follow_moves(node->operands[0], own_weight_.index, true) == own_weight_)
        add_pass(*node);
    }
    find_factor();
    return std::move(found_);
  }

 private:
  // Only that of the scores may have an addend.
  template <typename Test>
  const Node* find(const Test& test) const {
    const auto found = std::ranges::find_if(
        products_, [&](const Node* own) { return own->roles.size() == 2 && test(own); });
    return found != products_.end() ? *found : nullptr;
  }

  void find_mask(const Node* before_softmax) {
    found_.modified = before_softmax;
    Reading chosen = follow_moves(before_softmax, own_weight_.index);
    while (converts_floats(chosen.source) && !is_half(chosen.source->dtype))
      chosen = operand_of(chosen, 0);
    const auto& [source, index] = chosen;
    if (!source->applies(Op::kWhere) || index != own_weight_.index ||
        source->shape != weights_.shape)
      return;
    for (const int hidden : {2, 1}) {
      if (constant_in(source->operands[hidden]) != -aten::kInf) continue;
      found_.mask = source->operands[0];
      found_.mask_hides = hidden == 1;
      found_.modified = source->operands[3 - hidden];
      return;
    }
  }

  // Whether the scores' gradient is only a multiple of the softmax's, where the mask shows that.
  bool only_scales(const ModifiedAttention::Pass& pass, double factor) const {
    const Multiple scaled(follow_moves(pass.of_scores, {head_, query_, key_}));
    const Reading wanted{pass.of_modified, own_weight_.index};
    if (found_.mask == nullptr) return scaled.factor == factor && scaled.of == wanted;
    const int hidden = found_.mask_hides ? 1 : 2;
    if (scaled.factor != factor || !scaled.of.source->applies(Op::kWhere)) return false;
    const Multiple shown(operand_of(scaled.of, 3 - hidden));
    return constant_in(scaled.of.source->operands[hidden]) == 0.0 && shown.factor == 1 &&
           shown.of == wanted &&
           operand_of(scaled.of, 0) == follow_moves(found_.mask, own_weight_.index);
  }

  void find_factor() {
    const Reading scores{found_.scores, {head_, query_, key_}};
    const Multiple whole(follow_moves(found_.modified, own_weight_.index));
    const Node* sum = whole.of.source;
    const bool adds = sum->applies(Op::kAdd) && whole.factor == 1 &&
                      whole.of.index == own_weight_.index && sum->shape == weights_.shape;
    const Multiple scaled = adds ? Multiple(operand_of(whole.of, 0)) : whole;
    if (found_.scores->roles.size() != 2 || scaled.of != scores ||
        !std::isnormal(static_cast<float>(scaled.factor)) ||
        (adds && comes_from(sum->operands[1], found_.scores)) ||
        !std::ranges::all_of(found_.passes,
                             [&](const auto& pass) { return only_scales(pass, scaled.factor); }))
      return;
    if (adds && whole.narrowed_to.value_or(found_.result->dtype) != found_.result->dtype) return;
    found_.factor = scaled.factor;
    found_.bias = adds ? sum->operands[1] : nullptr;
    found_.rounds_biased = adds && whole.narrowed_to;
  }

  bool spans(const Node* matrices, Expr rows, Expr columns) const {
    return matrices->shape == Shape{found_.shape[0] * found_.shape[1], rows, columns};
  }

  bool reads_weights(const Node* operand, Expr row, Expr column) const {
    const auto size = [&](Expr variable) { return found_.shape[variable == query_ ? 2 : 3]; };
    return spans(operand, size(row), size(column)) &&
           follow_moves(operand, {head_, row, column}, true) == own_weight_;
  }

  static bool are_same(const Node* a, const Node* b, bool is_turned) {
    const Exprs index = ir::dim_variables(context_of(a), a->shape);
    if (!is_turned) return a->shape == b->shape && follow_moves(a, index) == follow_moves(b, index);
    return b->shape == Shape{a->shape[0], a->shape[2], a->shape[1]} &&
           follow_moves(a, index) == follow_moves(b, {index[0], index[2], index[1]});
  }

  void add_pass(const Node& of_modified) {
    const Reading of_weights =
        follow_moves(of_modified.operands[1]->operands.at(0), own_weight_.index, true);
    const Node* product = find([&](const Node* own) {
      return spans(own, found_.shape[2], found_.shape[3]) &&
             of_weights == Reading{own, {head_, query_, key_}} &&
             are_same(right_of(own), right_of(found_.result), true);
    });
    if (product == nullptr) return;
    ModifiedAttention::Pass pass{left_of(product), &of_modified};
    pass.for_value = find([&](const Node* own) {
      return own->id > pass.gradient->id && reads_weights(left_of(own), key_, query_) &&
             are_same(right_of(own), pass.gradient, false) && is_in_phase_of(*own, of_modified);
    });
    pass.for_query = find([&](const Node* own) {
      return comes_from(left_of(own), &of_modified) &&
             are_same(right_of(own), right_of(found_.scores), true);
    });
    if (pass.for_query != nullptr) pass.of_scores = left_of(pass.for_query);
    pass.for_turned_key = find([&](const Node* own) {
      return comes_from(right_of(own), &of_modified) &&
             are_same(left_of(own), left_of(found_.scores), true) &&
             (pass.of_scores == nullptr || are_same(right_of(own), pass.of_scores, false));
    });
    if (pass.for_turned_key != nullptr) pass.of_scores = right_of(pass.for_turned_key);
    if (pass.of_scores != nullptr && pass.of_scores->shape == found_.scores->shape)
      found_.passes.push_back(pass);
  }

  bool is_in_phase_of(const Node& a, const Node& b) const {
    const auto between =
        std::span(weights_.graph->nodes()).subspan(std::min(a.id, b.id), std::abs(a.id - b.id));
    return std::ranges::none_of(between,
                                [](const auto& node) { return node->prim == Prim::kReturn; });
  }

  const Node& weights_;
  const std::vector<const Node*>& products_;
  Expr head_;
  Expr query_;
  Expr key_;
  Reading own_weight_;
  ModifiedAttention found_{};
};

}  // namespace

Exprs ModifiedAttention::place(Exprs index) const {
  if (modified->rank() == 3) index.erase(index.begin());
  return index;
}

const Node* maker_of(const Node* value) {
  if (value->prim == Prim::kHeavy) value = value->operands[0];
  const bool is_only_result =
      value->prim == Prim::kResult && ir::results_of(*value->operands[0]).size() == 1;
  return is_only_result ? value->operands[0] : value;
}

Expr Reading::address() const {
  return dot(context_of(source), index, contiguous_strides(source->shape));
}

bool Reading::operator==(const Reading& other) const {
  return maker_of(source) == maker_of(other.source) && address() == other.address();
}

Reading follow_moves(const Node* value, Exprs index, bool passes_casts) {
  for (; value->prim == Prim::kCopy || value->is_plain_view() ||
         (passes_casts && converts_floats(value));
       value = value->operands[0]) {
    if (value->prim != Prim::kView) continue;
    Exprs inner;
    for (const Expr e : value->map) inner.push_back(substitute(e, sym::Role::kDim, index));
    index = std::move(inner);
  }
  return {value, std::move(index)};
}

std::vector<ModifiedAttention> find_modified_attention(const ir::Graph& imported) {
  std::vector<const Node*> products;
  for (const auto& node : imported.nodes()) {
    if (node->heavy == ir::Heavy::kMatrixProduct && node->prim == Prim::kHeavy && node->rank() == 3)
      products.push_back(node.get());
  }
  std::vector<ModifiedAttention> all;
  for (const auto& node : imported.nodes()) {
    const auto is_long = [](Expr size) { return size->lo > 1; };
    // A gradient is weights * (their gradient - a sum).
    const bool is_weights = node->is_softmax && !node->operands[1]->applies(Op::kSub);
    if (!is_weights || node->rank() < 3 || node->rank() > 4 ||
        !std::ranges::all_of(std::span(node->shape).last(2), is_long))
      continue;
    if (auto found = Search(*node, products).run()) all.push_back(std::move(*found));
  }
  return all;
}

}  // namespace kiln::select
