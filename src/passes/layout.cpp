// Values take the memory order of what they read, so that a kernel's loads and stores run along
// the same axis. This is what carries channels-last from one convolution to the next.
#include <algorithm>
#include <cmath>

#include "passes/passes.h"

namespace kiln::passes {
namespace {

using ir::Node;
using ir::Prim;

// For each dimension, how far apart its neighbours are in the memory behind it; 0 for no opinion.
using Distances = std::vector<int64_t>;

Distances hints(const Shape& shape, const Exprs& strides) {
  Distances distances;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    distances.push_back(shape[dim].is(1) ? 0 : strides[dim]->hint);
  }
  return distances;
}

Distances through_view(const Node& view, const Distances& source) {
  const auto address = [&](int stepped) {
    int64_t total = 0;
    for (size_t dim = 0; dim < source.size(); ++dim) {
      total += source[dim] * sym::evaluate(view.map[dim], [&](Expr variable) -> int64_t {
                 if (variable->role == sym::Role::kSize) return variable->hint;
                 return variable->role == sym::Role::kDim && variable->value == stepped ? 1 : 0;
               });
    }
    return total;
  };
  const int64_t origin = address(-1);
  Distances distances;
  for (int dim = 0; dim < view.rank(); ++dim) distances.push_back(std::abs(address(dim) - origin));
  // A dimension that is gathered where it was, as in resizing an image, keeps its place.
  for (int dim = 0; dim < view.rank() && view.rank() == std::ssize(source); ++dim) {
    if (distances[dim] == 0 && view.map[dim].uses(sym::Role::kIndirect) && !view.shape[dim].is(1))
      distances[dim] = source[dim];
  }
  return distances;
}

Distances inherit(const Node& node, const std::vector<Distances>& known) {
  if (node.prim == Prim::kView) return through_view(node, known[node.operands[0]->id]);
  if (node.prim == Prim::kProduct) return hints(node.shape, contiguous_strides(node.shape));
  Distances best(node.rank());
  const auto opinions = [](const Distances& d) { return std::ssize(d) - std::ranges::count(d, 0); };
  for (const Node* operand : node.operands) {
    if (opinions(known[operand->id]) > opinions(best)) best = known[operand->id];
    if (node.prim == Prim::kScatter) break;
  }
  return best;
}

// Sorts the dimensions that have an opinion among themselves; the others stay where they are.
Exprs strides_for(const Shape& shape, const Distances& distances) {
  std::vector<int> sorted;
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    if (distances[dim] != 0) sorted.push_back(dim);
  }
  std::ranges::stable_sort(sorted, std::greater(), [&](int dim) { return distances[dim]; });
  std::vector<int> order;
  order.reserve(shape.size());
  auto next = sorted.begin();
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    order.push_back(distances[dim] != 0 ? *next++ : dim);
  }
  return dense_strides(shape, order);
}

// For a scatter whose base is its own, and has no order to prefer.
void follow_updates(const Node& scatter, const Distances& updates) {
  if (scatter.rank() == std::ssize(updates))
    scatter.operands[0]->strides = strides_for(scatter.shape, updates);
}

}  // namespace

void assign_layouts(ir::Graph& graph, const std::vector<bool>& materialized) {
  // A scatter shares its base's memory, so strides demanded of it pass up the chain.
  for (size_t id = graph.size(); id-- > 0;) {
    const Node& node = *graph.nodes()[id];
    if (node.prim == Prim::kScatter) node.operands[0]->strides = node.strides;
  }
  std::vector<Distances> known(graph.size());
  std::vector<bool> is_blank(graph.size());
  for (const auto& node : graph.nodes()) {
    if (node->call) continue;
    if (node->prim == Prim::kScatter && is_blank[node->operands[0]->id])
      follow_updates(*node, known[node->operands[1]->id]);
    if (node->prim == Prim::kScatter || node->prim == Prim::kWrite) {
      node->strides = node->operands[0]->strides;
    }
    if (!node->strides) {
      known[node->id] = inherit(*node, known);
      if (!materialized[node->id]) continue;
      is_blank[node->id] = node->prim == Prim::kCopy && node->operands[0]->prim == Prim::kConstant;
      node->strides = strides_for(node->shape, known[node->id]);
    }
    known[node->id] = hints(node->shape, *node->strides);
  }
}

}  // namespace kiln::passes
