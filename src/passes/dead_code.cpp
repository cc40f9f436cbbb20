#include <ranges>

#include "passes/passes.h"

namespace kiln::passes {
namespace {

using ir::Prim;

bool is_needed_regardless(const ir::Node& node) {
  return node.prim == Prim::kInput || node.prim == Prim::kWrite || node.prim == Prim::kReturn ||
         (node.prim == Prim::kCall && node.call->has_effect);
}

}  // namespace

void remove_dead_code(ir::Graph& graph) {
  std::vector<bool> live(graph.size());
  for (const auto& node : graph.nodes() | std::views::reverse) {
    if (is_needed_regardless(*node)) live[node->id] = true;
    if (!live[node->id]) continue;
    for (const ir::Node* operand : node->operands) live[operand->id] = true;
  }
  // An unused result of a call with an effect may still bind a size.
  for (const auto& node : graph.nodes()) {
    if (node->prim == Prim::kResult && node->operands[0]->call->has_effect) live[node->id] = true;
  }
  for (auto& node : graph.take_nodes()) {
    if (live[node->id]) graph.put_back(std::move(node));
  }
}

}  // namespace kiln::passes
