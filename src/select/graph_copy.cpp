#include "select/graph_copy.h"

#include <algorithm>

namespace kiln::select {

using ir::Node;
using ir::Prim;
using ir::Value;

GraphCopy::GraphCopy(const ir::Graph& original)
    : graph_(std::make_unique<ir::Graph>(original.shared_context())),
      copies_(original.size()),
      is_offered_(original.size()),
      is_kept_result_(original.size()) {
  std::vector<int> uses(original.size());
  for (const auto& node : original.nodes()) {
    for (const Node* operand : node->operands) ++uses[operand->id];
    if (node->prim != Prim::kHeavy) continue;
    // A copy that was made for an earlier call has that use too.
    const Node& call = *node->operands[0]->operands[0];
    for (const Node* operand : call.operands)
      is_offered_[operand->id] = operand->prim == Prim::kCopy && uses[operand->id] == 1;
  }
}

void GraphCopy::add(const Node& original) {
  if (is_offered_[original.id]) return;
  replace(original,
          original.prim == Prim::kCopy ? copy_in_memory(original, false) : duplicate(original));
  if (original.prim == Prim::kReturn) unclaimed_.clear();
}

void GraphCopy::keep_result(const Node& original) {
  add(original);
  copies_[original.id]->fresh = true;
  is_kept_result_[original.id] = true;
}

Value GraphCopy::find(const Node& original) {
  if (copies_[original.id] == nullptr) replace(original, copy_in_memory(original, true));
  return copies_[original.id];
}

Argument GraphCopy::find(const Node& call, Argument argument) {
  drop_needless_layout(call, argument);
  argument.number = find(*call.operands[argument.number])->id;
  return argument;
}

Value GraphCopy::duplicate(const Node& original) {
  Node copy = original.duplicate();
  for (Value& operand : copy.operands) operand = find(*operand);
  if (copy.call) {
    for_each_leaf(copy.call->arguments, [&](Argument& argument) {
      if (argument.kind == Argument::Kind::kTensor) drop_needless_layout(original, argument);
    });
  }
  return graph_->adopt(std::move(copy));
}

// One copy serves the heavy ops that were offered it and the first other use, as one storage does.
Value GraphCopy::copy_in_memory(const Node& original, bool is_offered) {
  const Value source = find(*original.operands[0]);
  if (is_kept_result_[original.operands[0]->id]) return source;
  std::vector<Value>& made = unclaimed_[source];
  const auto same = std::ranges::find(made, original.strides, &Node::strides);
  if (same == made.end()) {
    const Value copy = duplicate(original);
    if (is_offered) made.push_back(copy);
    return copy;
  }
  const Value copy = *same;
  copy->fresh = original.fresh;
  if (!is_offered) made.erase(same);
  return copy;
}

// A result that is passed whole goes back to PyTorch as the tensor that it is.
void GraphCopy::drop_needless_layout(const Node& call, Argument& argument) const {
  const Node& operand = *call.operands[argument.number];
  if (operand.prim != Prim::kCopy || !is_kept_result_[operand.operands[0]->id]) return;
  const Node& result = *operand.operands[0];
  if (argument.layout ==
      Layout{result.shape, result.strides.value(), graph_->context().constant(0)})
    argument.layout.reset();
}

}  // namespace kiln::select
