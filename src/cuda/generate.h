// CUDA C source. A kernel takes its pointers and then its sizes, and is launched on a
// one-dimensional grid.
#pragma once

#include "ir/target.h"
#include "kernel/source.h"

namespace kiln::cuda {

kernel::Source generate(const kernel::Kernel& kernel, const Target& target);

// What a unit of kernels starts with.
// See Segment::copier.
kernel::Source copier();

std::string prelude();
std::string function(const std::string& name, const kernel::Source& source);

}  // namespace kiln::cuda
