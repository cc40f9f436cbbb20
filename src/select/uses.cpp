#include "select/uses.h"

#include <ranges>

#include "select/imported_product.h"

namespace kiln::select {

using ir::Node;
using ir::Prim;

Uses::Uses(const ir::Graph& graph) : counts_(graph.size()), products_(graph.size()) {
  for (const auto& node : graph.nodes()) {
    if (!is_plain_product(*node)) continue;
    const Node& result = *node->operands[0];
    products_[result.id] = products_[result.operands[0]->id] = node.get();
  }
  for (const auto& node : graph.nodes() | std::views::reverse) {
    const bool is_needed = counts_[node->id] > 0 || node->call || node->prim == Prim::kWrite ||
                           (node->prim == Prim::kHeavy && !is_plain_product(*node));
    if (!is_needed || products_[node->id] != nullptr) continue;
    for (const Node* operand : node->operands | std::views::drop(is_plain_product(*node) ? 1 : 0))
      ++counts_[id_of_value(*operand)];
  }
}

}  // namespace kiln::select
