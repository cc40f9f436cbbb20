// The loops of maps, reductions and scans.
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cuda {

// The definition is only the body, which finds its place from `block`. `threads`, if not zero, is
// the size of a bundle's blocks.
loop::Source write_rows(const loop::Kernel& kernel, const TargetTraits& target, int threads = 0);

}  // namespace kiln::cuda
