#include "ir/build.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

using ir::Prim;
using ir::Value;

// A fused concatenation tests every part's range for every element.
constexpr size_t kMaxFusedParts = 8;

// Leaves `node` as the store of the last part.
void store_parts(ir::Graph& graph, ir::Node& node) {
  const int dim = node.dims[0];
  const std::vector<Value> parts = node.operands;
  Value base = graph.add(ir::derived(Prim::kEmpty, &node, {}));
  Expr start = graph.context().constant(0);
  for (size_t k = 0; k < parts.size(); ++k) {
    Exprs map = ir::dim_variables(graph.context(), parts[k]->shape);
    map[dim] = map[dim] + start;
    start = start + parts[k]->shape[dim];
    if (k + 1 < parts.size()) {
      base = ir::scatter(base, parts[k], std::move(map), {});
      continue;
    }
    node.prim = Prim::kScatter;
    node.operands = {base, parts[k]};
    node.map = std::move(map);
    node.dims.clear();
  }
}

}  // namespace

void prepare_scatters(ir::Graph& graph) {
  std::vector<int> uses(graph.size());
  for (const auto& node : graph.nodes()) {
    for (const ir::Node* operand : node->operands) ++uses[operand->id];
  }
  std::unordered_set<Value> reusable;
  for (auto& node : graph.take_nodes()) {
    if (node->prim == Prim::kConcat && node->operands.size() > kMaxFusedParts) {
      graph.set_origin(node->origin);
      store_parts(graph, *node);
    } else if (node->prim == Prim::kScatter && !reusable.contains(node->operands[0])) {
      graph.set_origin(node->origin);
      node->operands[0] = ir::copy(node->operands[0], std::nullopt, true);
    }
    if (node->prim == Prim::kScatter && uses[node->id] == 1) reusable.insert(node.get());
    if (node->prim == Prim::kReturn) reusable.clear();
    graph.put_back(std::move(node));
  }
}

}  // namespace kiln::passes
