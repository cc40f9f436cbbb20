// Rewrites of tensor IR, declared in the order that they run.
#pragma once

#include "ir/graph.h"
#include "ir/target_traits.h"

namespace kiln::passes {

// For the example's sizes.
inline int64_t bytes(const ir::Node& node) {
  return element_count(&node)->hint * bytes_of(node.dtype);
}

// Composes views, folds identities and merges equal values.
void simplify(ir::Graph& graph);

void remove_dead_code(ir::Graph& graph);

// Scatters straight into a sum what would be scattered into zeros and then added to it, as the
// gradients of a shared embedding are.
void merge_scattered_sums(ir::Graph& graph);

// Drops each copy whose operand is, or can be, laid out so that a window on it will do.
void elide_copies(ir::Graph& graph);

// Turns concatenations of many parts into a store for each, and gives every scatter a base that
// nothing else reads, so that it can work in place.
void prepare_scatters(ir::Graph& graph);

// Moves each call that only waits down to the first node that needs it.
void delay_waits(ir::Graph& graph);

// All of the above, which a graph goes through once. They take a joint graph too: see split.h.
void prepare(ir::Graph& graph);

// Where a scatter's result only replaces the input that it began with, as in a KV cache, has it
// work in that input. Nothing may rewrite the graph afterwards.
void scatter_into_inputs(ir::Graph& graph);

// What the pass above may do with each input, if the graph writes to it.
enum class Storing : uint8_t { kWhole, kReplacesElements, kAddsToElements };
std::vector<Storing> how_inputs_are_stored(const ir::Graph& graph);

// Lays out the constant operands of products in their targets' panels. `is_constant` is by id.
void pack_weights(ir::Graph& graph, const std::vector<bool>& is_constant,
                  const TraitsByDevice& targets);

// Whether the kernel can compute a product's operand `k` as it goes. It must fetch each element
// only once, since one tile covers the other operand.
bool is_fetched_once(const ir::Node& product, size_t k, const TargetTraits& target);

// What each value is to the decoded factors of products, by id: see ir/decoding.h.
enum class Decoded : uint8_t { kUnrelated, kShared, kStep };
std::vector<Decoded> find_decoded(const ir::Graph& graph, const TraitsByDevice& targets);

// Which values to compute once, by id; the others are recomputed wherever they are used.
std::vector<bool> choose_materialized(const ir::Graph& graph, const TraitsByDevice& targets);

// Gives strides to those values, following the memory order of what they read.
void assign_layouts(ir::Graph& graph, const std::vector<bool>& materialized);

}  // namespace kiln::passes
