// The importer copies every operand of a call, and every result, into the layout that eager would
// give it. Most of those copies are not needed.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

using ir::Node;
using ir::Prim;
using ir::Value;

// Where a dropped copy's elements are found instead.
struct Window {
  Value source = nullptr;
  Expr offset;
};

class Elision {
 public:
  explicit Elision(ir::Graph& graph)
      : graph_(graph), windows_(graph.size()), claimed_(graph.size()), is_fixed_(graph.size()) {}

  void run() {
    for (const auto& node : graph_.nodes()) {
      for (const Node* operand : node->operands)
        is_fixed_[operand->id] = is_fixed_[operand->id] || node->call != nullptr;
    }
    // Results go first: unlike an operand, a result cannot be served by someone else's copy.
    for (const bool fresh : {true, false}) {
      for (const auto& node : graph_.nodes()) {
        if (node->prim == Prim::kCopy && node->strides && node->fresh == fresh) elide(*node);
      }
    }
    for (Value& result : graph_.nodes().back()->operands) {
      if (result->prim == Prim::kCopy && !result->strides) result = in_any_layout(result);
    }
    for (const auto& node : graph_.nodes()) {
      if (node->call) redirect(*node);
    }
  }

 private:
  // The offset at which `source`, with these strides, holds the copy's layout; or null.
  Expr offset_within(const Node& copy, const Exprs& map, const Exprs& strides) const {
    sym::Context& context = graph_.context();
    const Expr wanted = dot(context, ir::dim_variables(context, copy.shape), *copy.strides);
    const Expr offset = dot(context, map, strides) - wanted;
    return offset.uses_indices() ? Expr() : offset;
  }

  // The layout for a source whose dimensions follow the copy's memory order.
  Exprs following(const Node& copy, const Exprs& map, const Shape& shape) const {
    const Exprs index = ir::dim_variables(graph_.context(), copy.shape);
    Exprs keys(map.size(), graph_.context().constant(sym::kInfinity));
    for (size_t dim = 0; dim < map.size(); ++dim) {
      for (size_t k = 0; k < index.size(); ++k) {
        const Expr stride = (*copy.strides)[k];
        if (map[dim].uses(index[k]) && stride->hint < keys[dim]->hint) keys[dim] = stride;
      }
    }
    return dense_strides(shape, memory_order(keys));
  }

  // Kiln's attention writes its rows to wherever they are wanted.
  bool may_reorder_rows(const Node& source) const {
    if (source.prim != Prim::kResult || source.rank() != 4 || is_fixed_[source.id]) return false;
    const ir::Heavy kind = source.operands[0]->heavy;
    return kind == ir::Heavy::kAttention || kind == ir::Heavy::kAttentionBackward;
  }

  void elide(Node& copy) {
    Value source = copy.operands[0];
    if (copy.fresh && source->prim == Prim::kCopy && !source->fresh) source = source->operands[0];
    Exprs map = ir::dim_variables(graph_.context(), copy.shape);
    if (source->is_plain_view() && !source->strides) {
      map = source->map;
      source = source->operands[0];
    }
    const bool is_whole = element_count(source) == element_count(&copy);
    if (source->prim == Prim::kCopy) return;
    if (copy.fresh && !(is_whole && can_give_away(*source))) return;
    Expr offset = source->strides ? offset_within(copy, map, *source->strides) : Expr();
    if (!offset && is_whole && (!source->strides || may_reorder_rows(*source))) {
      Exprs strides = following(copy, map, source->shape);
      if (!source->strides || strides.back().is(1)) offset = offset_within(copy, map, strides);
      if (offset) source->strides = std::move(strides);
    }
    // A library may insist on the alignment that a copy would have had.
    if (!offset || source->unaligned || !sym::is_multiple(offset * bytes_of(copy.dtype), 16))
      return;
    if (copy.fresh && !offset.is(0)) return;
    claimed_[source->id] = claimed_[source->id] || copy.fresh;
    is_fixed_[source->id] = true;
    windows_[copy.id] = {source, offset};
  }

  Value in_any_layout(Value copy) {
    const Value source = copy->operands[0];
    if (!can_give_away(*source)) return copy;
    claimed_[source->id] = true;
    return source;
  }

  // Whether the caller may have this value's memory for its own.
  bool can_give_away(const Node& source) const {
    return source.prim != Prim::kInput && !source.fresh && !claimed_[source.id];
  }

  void redirect(Node& user) const {
    for_each_leaf(user.call->arguments, [&](Argument& argument) {
      if (argument.kind != Argument::Kind::kTensor) return;
      const Node& copy = *user.operands[argument.number];
      const Window& window = windows_[copy.id];
      if (window.source == nullptr) return;
      if (!argument.layout) argument.layout = {copy.shape, *copy.strides, window.offset * 0};
      argument.layout->offset = argument.layout->offset + window.offset;
    });
    for (Value& operand : user.operands) {
      if (const Value source = windows_[operand->id].source) operand = source;
    }
  }

  ir::Graph& graph_;
  std::vector<Window> windows_;
  std::vector<bool> claimed_;
  std::vector<bool> is_fixed_;  // a call relies on its layout
};

}  // namespace

void elide_copies(ir::Graph& graph) { Elision(graph).run(); }

}  // namespace kiln::passes
