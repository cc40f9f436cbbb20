// A product on tensor cores, with what follows it applied to the sums while they are in registers.
#pragma once

#include "ir/target.h"
#include "kernel/source.h"

namespace kiln::cuda {

kernel::Source write_product(const kernel::Kernel& kernel, const Target& target);

}  // namespace kiln::cuda
