// Lanes move as one access only where sizes are known to be multiples of their number, and a row
// stays in registers only if its length is bounded. So a kernel whose sizes vary gets more bodies,
// for the calls in which those hold. Which one runs depends on the sizes alone.
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cuda {

// As write_rows, with whichever of those bodies would gain.
loop::Source write_cases(const loop::Kernel& kernel, const TargetTraits& target);

}  // namespace kiln::cuda
