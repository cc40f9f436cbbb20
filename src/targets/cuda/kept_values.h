// What a thread holds in registers from one sweep over its row to the next.
#pragma once

#include "loop/sweeps.h"

namespace kiln::cuda {

struct KeptValues {
  std::vector<int> ids;
  int bytes = 0;  // for each element
};

// Gives the fewest bytes from which later sweeps can go on without loading anything again. Of
// equal choices, it takes the one that leaves the least to compute.
KeptValues choose_kept_values(const loop::Kernel& kernel, const loop::Sweeps& sweeps);

}  // namespace kiln::cuda
