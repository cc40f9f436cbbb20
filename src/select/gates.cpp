#include "select/gates.h"

#include <algorithm>
#include <map>

#include "select/imported_product.h"
#include "select/uses.h"

namespace kiln::select {
namespace {

using ir::Node;
using ir::Prim;
using ir::Role;
using ir::Term;

// The half of a product's columns that a value is computed from, one element at a time.
struct Half {
  const Node* product = nullptr;
  int number = 0;
};

bool is_worth_splitting(const Node& product, Device device) {
  // With fewer, the weights are most of the traffic.
  constexpr int64_t kFewestRows = 256;
  constexpr int64_t kAlignedColumns = 16;
  if (!is_plain_product(product) || product.device != device || !is_half(product.dtype))
    return false;
  const Node* addend = operand_in_role(product, Role::kAddend);
  return product.shape[0]->hint >= kFewestRows && product.shape[1].constant() &&
         product.shape[1]->value % kAlignedColumns == 0 &&
         (addend == nullptr || addend->shape == Shape{product.shape[1]}) &&
         ir::unmoved_source(operand_in_role(product, Role::kRight))->prim == Prim::kInput;
}

Half half_behind(const Node& view, Device device) {
  if (!view.is_plain_view() || !is_worth_splitting(*view.operands[0], device)) return {};
  const int64_t middle = view.operands[0]->shape[1]->value / 2;
  if (view.map[1]->hi >= middle && view.map[1]->lo < middle) return {};
  return {view.operands[0], view.map[1]->hi < middle ? 0 : 1};
}

// Gives the products that are read only by halves, which are multiplied together.
std::vector<const Node*> find_gated(const ir::Graph& graph, Device device) {
  const Uses uses(graph);
  std::vector<Half> halves(graph.size());
  std::vector<int> halved_uses(graph.size());
  std::vector<const Node*> gated;
  for (const auto& node : graph.nodes()) {
    if (uses.count(*node) == 0) continue;
    Half& own = halves[node->id] = half_behind(*node, device);
    if (own.product != nullptr) ++halved_uses[own.product->id];
    if (node->prim != Prim::kPointwise) continue;
    for (const Node* operand : node->operands) {
      const Half& other = halves[operand->id];
      if (other.product == nullptr) continue;
      if (node->op == ir::Op::kMul && own.product == other.product && own.number != other.number)
        gated.push_back(own.product);
      own = other;
    }
  }
  std::erase_if(gated, [&](const Node* own) { return halved_uses[own->id] != uses.count(*own); });
  return gated;
}

// The argument is a narrower window on the memory that the whole has.
Factor half_of(Factor whole, int number) {
  auto [value, argument] = std::move(whole);
  const int last = value->rank() - 1;
  const Expr width = value->shape[last] / 2;
  const Node& memory = *value->graph->nodes()[argument.number];
  Layout layout = argument.layout.value_or(Layout{memory.shape, memory.strides.value(), width * 0});
  layout.sizes[last] = width;
  layout.offset = layout.offset + layout.strides[last] * width * number;
  argument.layout = std::move(layout);
  return {slice(value, last, width * number, width), std::move(argument)};
}

}  // namespace

std::unique_ptr<ir::Graph> split_gated_products(const ir::Graph& imported, Device device) {
  std::map<const Node*, std::array<Term, 2>> halves;
  for (const Node* product : find_gated(imported, device)) halves.try_emplace(product);
  if (halves.empty()) return nullptr;
  auto graph = std::make_unique<ir::Graph>(imported.shared_context());
  std::vector<ir::Value> copies(imported.size());
  const auto find = [&](const Node& original) { return Term(copies[original.id]); };
  for (const auto& node : imported.nodes()) {
    Node copy = node->duplicate();
    for (ir::Value& operand : copy.operands) operand = find(*operand);
    if (const auto [product, number] = half_behind(*node, device); halves.contains(product)) {
      copy.operands[0] = halves.at(product)[number];
      copy.map[1] = copy.map[1] - copy.operands[0]->shape[1] * number;
    }
    copies[node->id] = graph->adopt(std::move(copy));
    for (int number = 0; number < 2 && halves.contains(node.get()); ++number) {
      std::vector<Factor> factors;
      for (const Role role : {Role::kAddend, Role::kLeft, Role::kRight}) {
        if (operand_in_role(*node, role) == nullptr) continue;
        const Factor whole = same_factor(*node, role, find);
        factors.push_back(role == Role::kLeft ? whole : half_of(whole, number));
      }
      halves.at(node.get())[number] = add_product(*graph, *node, factors);
    }
  }
  return graph;
}

}  // namespace kiln::select
