// CUDA C source. A kernel takes its pointers and then its sizes, and is launched on a
// one-dimensional grid. A body is a source whose definition has statements alone, which find their
// place from `block`.
#pragma once

#include "targets/target.h"

namespace kiln::cuda {

// See Target::generate.
Generated generate(const loop::Schedule& schedule, size_t first, const TargetTraits& target);

}  // namespace kiln::cuda
