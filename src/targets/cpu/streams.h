// Reductions that are bound by reading a large input, such as a matrix times a vector.
#pragma once

#include "loop/kernel.h"

namespace kiln::cpu {

// Whether it is a load that walks along `axis` through more memory than the nearer caches hold.
bool is_long_stream(const loop::Kernel& kernel, const loop::Instruction& load, int axis);

// The same kernel, with a few rows that lie far apart to an iteration, where that pays. A core
// keeps more reads in flight for several streams than for one.
loop::Kernel interleave_rows(const loop::Kernel& kernel);

}  // namespace kiln::cpu
