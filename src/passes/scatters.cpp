#include <unordered_map>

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

std::vector<int> count_uses(const ir::Graph& graph) {
  std::vector<int> uses(graph.size());
  for (const auto& node : graph.nodes()) {
    for (const ir::Node* operand : node->operands) ++uses[operand->id];
  }
  return uses;
}

bool is_product(const ir::Node& node) {
  return node.prim == Prim::kResult && node.operands[0]->call->writes_out;
}

bool sums_into(const ir::Node& node) {
  return node.prim == Prim::kScatter && node.accumulates && node.reducer == ir::Reducer::kSum;
}

bool is_zero(const ir::Node& node) { return node.prim == Prim::kConstant && node.scalar.bits == 0; }

// Whether it is a sum that began at zero. Such a one is never -0, which adding zero would change.
bool is_sum(const ir::Node* node) {
  while (sums_into(*node)) node = node->operands[0];
  while (node->is_plain_view()) node = node->operands[0];
  return is_zero(*node) || is_product(*node) || node->prim == Prim::kProduct;
}

}  // namespace

void merge_scattered_sums(ir::Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  for (const auto& node : graph.nodes()) {
    if (node->prim != Prim::kPointwise || node->op != ir::Op::kAdd) continue;
    for (const int k : {1, 0}) {
      const ir::Node& scatter = *node->operands[k];
      const Value other = node->operands[1 - k];
      if (!sums_into(scatter) || !is_zero(*scatter.operands[0]) || uses[scatter.id] != 1 ||
          !is_sum(other))
        continue;
      const int id = node->id;
      *node = scatter;
      node->id = id;
      node->operands[0] = other;
      break;
    }
  }
}

void prepare_scatters(ir::Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  // The values that a scatter may work in, with their strides where those are fixed.
  std::unordered_map<Value, std::optional<Exprs>> reusable;
  for (auto& node : graph.take_nodes()) {
    std::optional<Exprs> fixed;
    if (node->prim == Prim::kConcat && node->operands.size() > kMaxFusedParts) {
      graph.set_origin(node->origin);
      store_parts(graph, *node);
    } else if (node->prim == Prim::kScatter) {
      const auto base = reusable.find(node->operands[0]);
      if (base != reusable.end() &&
          (!base->second || !node->strides || base->second == node->strides)) {
        if (base->second) node->strides = base->second;
        fixed = base->second;
      } else {
        graph.set_origin(node->origin);
        node->operands[0] = ir::copy(node->operands[0], std::nullopt, true);
      }
    }
    if (uses[node->id] == 1 && (node->prim == Prim::kScatter || is_product(*node)))
      reusable[node.get()] = is_product(*node) ? node->strides : fixed;
    if (node->prim == Prim::kReturn) reusable.clear();
    graph.put_back(std::move(node));
  }
}

}  // namespace kiln::passes
