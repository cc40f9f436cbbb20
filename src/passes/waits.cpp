#include "passes/passes.h"

namespace kiln::passes {
namespace {

using ir::Node;
using ir::Prim;

// Gives the call that waits, if the node is one or is a result of one.
const Node* wait_behind(const Node& node) {
  const Node& call = node.prim == Prim::kResult ? *node.operands[0] : node;
  return call.prim == Prim::kCall && call.call->waits ? &call : nullptr;
}

// The work may still be reading what such a node changes or frees.
bool ends_all_work(const Node& node) {
  return node.prim == Prim::kReturn || node.prim == Prim::kWrite ||
         (node.call && node.call->mutates);
}

}  // namespace

void delay_waits(ir::Graph& graph) {
  // These are the waits that have been passed over, each with its results.
  std::vector<std::unique_ptr<Node>> delayed;
  const auto release = [&](const Node* wait) {
    for (auto& node : delayed) {
      if (wait == nullptr || wait_behind(*node) == wait) graph.put_back(std::move(node));
    }
    std::erase(delayed, nullptr);
  };
  for (auto& node : graph.take_nodes()) {
    if (ends_all_work(*node)) release(nullptr);
    for (const Node* operand : node->operands) {
      if (operand->prim == Prim::kResult && wait_behind(*operand) != nullptr)
        release(wait_behind(*operand));
    }
    if (wait_behind(*node) != nullptr) {
      delayed.push_back(std::move(node));
    } else {
      graph.put_back(std::move(node));
    }
  }
}

}  // namespace kiln::passes
