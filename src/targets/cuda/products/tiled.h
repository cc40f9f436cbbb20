// A product on any GPU's tensor cores, with what follows it applied to the sums while they are in
// registers.
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cuda {

loop::Source write_tiled_product(const loop::Kernel& kernel, const TargetTraits& target);

}  // namespace kiln::cuda
