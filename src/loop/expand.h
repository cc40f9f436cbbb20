#pragma once

#include "ir/target.h"
#include "loop/kernel.h"

namespace kiln::loop {

// The kernel that computes one materialized value, from other materialized values.
Kernel expand(const ir::Node& root, const Target& target);

}  // namespace kiln::loop
