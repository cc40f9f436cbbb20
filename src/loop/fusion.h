// Turns a graph with layouts into an ordered list of fused kernels and calls.
#pragma once

#include "ir/target_traits.h"
#include "loop/schedule.h"

namespace kiln::loop {

Schedule fuse(const ir::Graph& graph, const TraitsByDevice& targets);

}  // namespace kiln::loop
