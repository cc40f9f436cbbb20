#pragma once

#include "ir/target.h"
#include "kernel/kernel.h"

namespace kiln::kernel {

// The kernel that computes one materialized value, from other materialized values.
Kernel expand(const ir::Node& root, const Target& target);

}  // namespace kiln::kernel
