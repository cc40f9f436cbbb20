#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cpu {

// Writes the kernel that select/sorting.h calls.
loop::Source generate_selection(const ir::Node& call, const TargetTraits& target);

}  // namespace kiln::cpu
