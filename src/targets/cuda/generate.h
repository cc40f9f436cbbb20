// CUDA C source. A kernel takes its pointers and then its sizes, and is launched on a
// one-dimensional grid.
#pragma once

#include "ir/target.h"
#include "loop/source.h"

namespace kiln::cuda {

// A body is a source whose definition has statements alone, which find their place from `block`.
loop::Source write_body(const loop::Kernel& kernel, const Target& target);
// Gives a body its parameters.
loop::Source finish(loop::Source body);

// See Segment::copier.
loop::Source copier();

// What a unit of kernels starts with.
std::string prelude(bool has_products);
std::string function(const std::string& name, const loop::Source& source);

}  // namespace kiln::cuda
