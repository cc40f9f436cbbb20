// What becomes of a kernel once nothing more can join it.
#pragma once

#include "loop/split.h"

namespace kiln::loop {

// The kernel as its generator takes it, or the two that its rows are split over.
std::vector<Kernel> finish(Kernel kernel, bool may_split, const TargetTraits& target,
                           const NewBuffer& new_buffer);

// The same for one that carries or finishes column sums, and still has all of its stores.
Kernel finish_carrying(const Kernel& kernel, const std::function<bool(const ir::Node*)>& is_needed);

}  // namespace kiln::loop
