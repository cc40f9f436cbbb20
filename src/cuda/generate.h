// CUDA C source. A kernel takes its pointers and then its sizes, and is launched on a
// one-dimensional grid.
#pragma once

#include "ir/target.h"
#include "kernel/source.h"

namespace kiln::cuda {

// A body is a source whose definition has statements alone, which find their place from `block`.
kernel::Source write_body(const kernel::Kernel& kernel, const Target& target);
// Gives a body its parameters.
kernel::Source finish(kernel::Source body);

// See Segment::copier.
kernel::Source copier();

// What a unit of kernels starts with.
std::string prelude(bool has_products);
std::string function(const std::string& name, const kernel::Source& source);

}  // namespace kiln::cuda
