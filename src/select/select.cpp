#include "select/select.h"

#include <algorithm>

namespace kiln::select {
namespace {

using ir::Node;
using ir::Prim;

// By a call's id: one of the heavy nodes that stand for its results, if there are any.
std::vector<const Node*> find_heavy_calls(const ir::Graph& graph) {
  std::vector<const Node*> heavy(graph.size());
  for (const auto& node : graph.nodes()) {
    if (node->prim != Prim::kHeavy) continue;
    const Node*& first = heavy[node->operands[0]->operands[0]->id];
    if (first == nullptr) first = node.get();
  }
  return heavy;
}

Results build_results(const HeavyOp& op, const Chooser& choose) {
  Results values = choose(op);
  values.resize(op.result_count());
  for (size_t k = 0; k < values.size(); ++k) {
    if (values[k] != nullptr && op.has_result(k)) values[k] = conform(values[k], op.result(k));
  }
  return values;
}

void settle_results(const Node& call, const Results& values, GraphCopy& copy) {
  const std::vector<const Node*> results = ir::results_of(call);
  const auto is_built = [&](const Node* result) { return values[result->number] != nullptr; };
  if (!std::ranges::all_of(results, is_built)) copy.add(call);
  for (const Node* result : results) {
    if (is_built(result)) {
      copy.replace(*result, values[result->number]);
    } else {
      copy.keep_result(*result);
    }
  }
}

}  // namespace

Selection select_heavy_ops(const ir::Graph& imported, const TraitsByDevice& targets,
                           Purpose purpose, const Chooser& choose) {
  const std::vector<const Node*> heavy_calls = find_heavy_calls(imported);
  const std::vector<Epilogue> epilogues = find_epilogues(imported);
  GraphCopy copy(imported);
  std::vector<Refusal> refusals;
  for (const auto& node : imported.nodes()) {
    if (const Node* heavy = heavy_calls[node->id]) {
      const HeavyOp op(*heavy, copy, targets.at(heavy->device), purpose, epilogues[node->id]);
      copy.graph().set_origin(node->origin);
      Results values(op.result_count());
      try {
        values = build_results(op, choose);
      } catch (const Unsupported& unsupported) {
        refusals.push_back({node->origin.site, unsupported.why});
      }
      settle_results(*node, values, copy);
    } else if (node->prim == Prim::kHeavy) {
      copy.replace(*node, copy.find(*node->operands[0]));
    } else if (node->prim != Prim::kResult || heavy_calls[node->operands[0]->id] == nullptr) {
      copy.add(*node);
    }
  }
  return {copy.take_graph(), std::move(refusals)};
}

}  // namespace kiln::select
