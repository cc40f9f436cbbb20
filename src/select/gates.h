// A gated layer often has one weight, and multiplies one half of its result by a function of the
// other. As two products, the second can do that in its epilogue, and the whole is never stored.
#pragma once

#include "ir/graph.h"

namespace kiln::select {

// Gives null if nothing changes.
std::unique_ptr<ir::Graph> split_gated_products(const ir::Graph& imported, Device device);

}  // namespace kiln::select
