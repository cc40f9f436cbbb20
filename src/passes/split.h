// Splits a joint graph into a forward graph and backward graphs. A joint graph has several returns:
// the forward's, and then one for each backward pass.
#pragma once

#include <map>

#include "ir/graph.h"
#include "ir/target_traits.h"

namespace kiln::passes {

struct Part {
  std::unique_ptr<ir::Graph> graph;
  // For each of its inputs, the number of the joint graph's input, or else ~k for saved value k.
  std::vector<int> sources;
  // These are for a backward pass: its number, and which of its gradients the first results are.
  // Any further results count as saved values, after all that came before them.
  int pass = -1;
  std::vector<int> results;
};

struct Split {
  // The forward's results are followed by the saved values.
  std::vector<Part> parts;
  // Whether any forward result or gradient depends on each input of the joint graph.
  std::vector<bool> is_read;
  // So many of the first saved values are sizes.
  size_t saved_sizes = 0;
  int saved_count = 0;
};

// Gives the forward values to save, by id. The backward recomputes whatever else it needs. Saving
// one that `may_change` in between takes a copy.
std::vector<bool> choose_saved(const ir::Graph& joint, const std::vector<bool>& may_change,
                               const TraitsByDevice& targets);

// Takes a prepared graph. One with a single return gives a single part.
Split split(ir::Graph& joint, const TraitsByDevice& targets);

// Gives parts that run one after another, and each give about a bucket of a backward pass's
// gradients. `saved_count` is the forward's.
std::vector<Part> cut_into_stages(Part whole, int saved_count, int64_t bucket_bytes,
                                  const TraitsByDevice& targets);

// A part, split again so that work on its weights alone is done once.
struct Frozen {
  Part folding;  // which gives the values that were not folded yet
  Part rest;     // whose saved values are folded ones, by their numbers
};

// Numbers the values that programs on the same weights have folded, by how each is made.
struct FoldedValues {
  std::map<std::string, int> numbers;
};

// `weights` says which weight each input is. Gives nothing if there is nothing to fold.
std::optional<Frozen> freeze(const ir::Graph& part, std::span<const int> weights,
                             FoldedValues& folded, const TraitsByDevice& targets);

}  // namespace kiln::passes
