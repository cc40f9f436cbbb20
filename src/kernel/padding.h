#pragma once

#include "kernel/kernel.h"

namespace kiln::kernel {

// A masked load gives zero already, so nothing need choose between it and zero padding. This must
// follow fusion, which replaces loads with values that have no mask.
Kernel pad_by_masks(Kernel kernel);

}  // namespace kiln::kernel
