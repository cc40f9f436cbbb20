#pragma once

#include "ir/target_traits.h"
#include "loop/kernel.h"

namespace kiln::loop {

// The kernel that computes one materialized value, from other materialized values.
Kernel expand(const ir::Node& root, const TargetTraits& target);

}  // namespace kiln::loop
