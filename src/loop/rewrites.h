// Rewrites of a fused kernel.
#pragma once

#include "loop/kernel.h"

namespace kiln::loop {

// Drops a mask that only rounds a long axis up, from each load that is inside its buffer all the
// same, so that whole vectors can be loaded. This must come before the next.
Kernel unmask_ends(Kernel kernel);

// A masked load gives zero already, so nothing need choose between it and zero padding. This must
// follow fusion, which replaces loads with values that have no mask.
Kernel pad_by_masks(Kernel kernel);

// Marks large stores that no later step reads, as those saved for a backward pass, if the kernel
// also makes a large one that is read.
Kernel set_unread_aside(Kernel kernel, const std::function<bool(const ir::Node*)>& is_read);

// Finds a softmax's total in the sweep that finds its largest element, if rows run along memory.
Kernel sum_exponentials_at_once(const Kernel& kernel);

}  // namespace kiln::loop
