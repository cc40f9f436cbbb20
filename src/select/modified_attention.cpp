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

bool applies(const Node* node, Op op) { return node->prim == Prim::kPointwise && node->op == op; }
const Node* left_of(const Node* product) { return operand_in_role(*product, Role::kLeft); }
const Node* right_of(const Node* product) { return operand_in_role(*product, Role::kRight); }

std::optional<double> constant_in(const Node* value) {
  const Node* source = ir::unmoved_source(value);
  if (source->prim != Prim::kConstant || source->dtype != DType::kF32) return std::nullopt;
  return source->scalar.real();
}

Reading operand_of(const Reading& pointwise, int k) {
  return follow_moves(pointwise.source->operands[k], pointwise.index);
}

std::optional<double> factor_in(const Reading& own) {
  return applies(own.source, Op::kMul) ? constant_in(own.source->operands[1]) : std::nullopt;
}

// The makers of all that has as many elements, and that the value is computed from one by one.
void collect_sources(const Node* value, std::set<const Node*>& found) {
  const bool is_elementwise =
      value->prim == Prim::kPointwise || value->prim == Prim::kCopy || value->is_plain_view();
  if (!found.insert(maker_of(value)).second || !is_elementwise || value->weighs_attention) return;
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
    const Shape& shape = weights.shape;
    const Exprs index =
        ir::dim_variables(context_of(&weights), {shape[0] * shape[1], shape[2], shape[3]});
    head_ = index[0], query_ = index[1], key_ = index[2];
    own_weight_ = {&weights, {head_ / shape[1], head_ % shape[1], query_, key_}};
  }

  std::optional<ModifiedAttention> run() {
    const Node* peak = &weights_;
    while (peak->prim != Prim::kReduce && !peak->operands.empty()) peak = peak->operands[0];
    if (peak->prim != Prim::kReduce || peak->dims != std::vector{3}) return std::nullopt;
    find_mask(peak->operands[0]);
    found_.scores = find([&](const Node* own) { return comes_from(found_.modified, own); });
    found_.result =
        find([&](const Node* own) { return reads_weights(left_of(own), query_, key_); });
    if (found_.scores == nullptr || found_.result == nullptr ||
        !spans(found_.scores, weights_.shape[2], weights_.shape[3]))
      return std::nullopt;
    find_bias();
    for (const auto& node : weights_.graph->nodes()) {
      if (node->weighs_attention && applies(node.get(), Op::kMul) &&
          follow_moves(node->operands[0], own_weight_.index) == own_weight_)
        add_pass(*node);
    }
    find_factor();
    return std::move(found_);
  }

 private:
  template <typename Test>
  const Node* find(const Test& test) const {
    const auto found = std::ranges::find_if(products_, test);
    return found != products_.end() ? *found : nullptr;
  }

  void find_mask(const Node* before_softmax) {
    found_.modified = before_softmax;
    const auto [source, index] = follow_moves(before_softmax, own_weight_.index);
    if (!applies(source, Op::kWhere) || index != own_weight_.index ||
        source->shape != weights_.shape)
      return;
    const Node* hidden = ir::unmoved_source(source->operands[2]);
    while (applies(hidden, Op::kCast)) hidden = ir::unmoved_source(hidden->operands[0]);
    if (hidden->prim != Prim::kConstant || !is_float(hidden->dtype) ||
        hidden->scalar.real() != -aten::kInf)
      return;
    found_.mask = source->operands[0];
    found_.modified = source->operands[1];
  }

  void find_bias() {
    const Node* sum = found_.modified;
    if (applies(sum, Op::kAdd) && follow_moves(sum->operands[0], own_weight_.index) ==
                                      Reading{found_.scores, {head_, query_, key_}})
      found_.bias = sum->operands[1];
  }

  void find_factor() {
    const Exprs place{head_, query_, key_};
    const Reading modified = follow_moves(found_.modified, own_weight_.index);
    const std::optional<double> factor = factor_in(modified);
    if (!factor || !std::isnormal(*factor) || found_.mask == nullptr ||
        operand_of(modified, 0) != Reading{found_.scores, place})
      return;
    const auto only_scales = [&](const ModifiedAttention::Pass& pass) {
      const Reading scaled = follow_moves(pass.of_scores, place);
      if (factor_in(scaled) != factor) return false;
      const Reading shown = operand_of(scaled, 0);
      return applies(shown.source, Op::kWhere) && constant_in(shown.source->operands[2]) == 0.0 &&
             operand_of(shown, 0) == follow_moves(found_.mask, own_weight_.index) &&
             operand_of(shown, 1) == Reading{pass.of_modified, own_weight_.index};
    };
    if (std::ranges::all_of(found_.passes, only_scales)) found_.factor = factor;
  }

  bool spans(const Node* matrices, Expr rows, Expr columns) const {
    return matrices->shape == Shape{weights_.shape[0] * weights_.shape[1], rows, columns};
  }

  bool reads_weights(const Node* operand, Expr row, Expr column) const {
    const auto size = [&](Expr variable) { return weights_.shape[variable == query_ ? 2 : 3]; };
    return spans(operand, size(row), size(column)) &&
           follow_moves(operand, {head_, row, column}, true) == own_weight_;
  }

  static bool are_same(const Node* a, const Node* b, bool is_turned) {
    const Exprs index = ir::dim_variables(context_of(a), a->shape);
    if (!is_turned) return a->shape == b->shape && follow_moves(a, index) == follow_moves(b, index);
    return b->shape == Shape{a->shape[0], a->shape[2], a->shape[1]} &&
           follow_moves(a, index) == follow_moves(b, {index[0], index[2], index[1]});
  }

  // The softmax's gradient is weights * (their gradient - a sum).
  void add_pass(const Node& of_modified) {
    const Reading of_weights =
        follow_moves(of_modified.operands[1]->operands.at(0), own_weight_.index, true);
    const Node* product = find([&](const Node* own) {
      return spans(own, weights_.shape[2], weights_.shape[3]) &&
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
  const auto changes_precision = [&] {
    return applies(value, Op::kCast) && is_float(value->operands[0]->dtype) &&
           !is_float8(value->dtype);
  };
  for (; value->prim == Prim::kCopy || value->is_plain_view() ||
         (passes_casts && changes_precision());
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
    if (node->heavy == ir::Heavy::kMatrixProduct && node->prim == Prim::kHeavy &&
        node->rank() == 3 && node->roles.size() == 2)
      products.push_back(node.get());
  }
  std::vector<ModifiedAttention> all;
  for (const auto& node : imported.nodes()) {
    const auto is_long = [](Expr size) { return size->lo > 1; };
    if (!node->weighs_attention || !applies(node.get(), Op::kWhere) || node->rank() != 4 ||
        !is_long(node->shape[2]) || !is_long(node->shape[3]))
      continue;
    if (auto found = Search(*node, products).run()) all.push_back(std::move(*found));
  }
  return all;
}

}  // namespace kiln::select
