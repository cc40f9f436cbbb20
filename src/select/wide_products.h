// Keeps a product with long rows, such as the logits that only a loss reads, from being held whole.
#pragma once

#include "ir/graph.h"
#include "ir/target_traits.h"

namespace kiln::select {

// Computes each such product, and all that reads it, a block of rows at a time. That includes the
// backward pass's share, since computing the product again there would add a third to its cost.
// Takes an imported graph, and gives null if it has no such product.
std::unique_ptr<ir::Graph> split_wide_products(const ir::Graph& imported,
                                               const TraitsByDevice& targets);

}  // namespace kiln::select
