// Splits a joint graph into a forward graph and backward graphs. A joint graph has several returns:
// the forward's, and then one for each backward pass.
#pragma once

#include <unordered_set>

#include "ir/graph.h"
#include "ir/target.h"

namespace kiln::passes {

struct Part {
  std::unique_ptr<ir::Graph> graph;
  // For each of its inputs, the number of the joint graph's input, or else ~k for saved value k.
  std::vector<int> sources;
};

struct Split {
  // The forward's results are followed by the saved values.
  std::vector<Part> parts;
  // Whether any forward result or gradient depends on each input of the joint graph.
  std::vector<bool> is_read;
};

// The forward values to save, by id. The backward recomputes whatever else it needs.
// The memory of those in `unsaved` may change in between, so saving one takes a copy.
std::vector<bool> choose_saved(const ir::Graph& joint, const std::vector<bool>& unsaved);

// Prepares the graph first, so the parts are prepared. The `sizes` are the first saved values.
Split split(ir::Graph& joint, const std::unordered_set<const ir::Node*>& unsaved, Exprs sizes);

// Splits a prepared graph in the same way: into what depends on its weights alone, and the rest,
// which takes the first part's results. Gives no parts if there is nothing to fold.
std::vector<Part> freeze(ir::Graph& graph, const Target& cpu);
// Since freezing changes a graph.
std::unique_ptr<ir::Graph> duplicate(const ir::Graph& graph);

}  // namespace kiln::passes
