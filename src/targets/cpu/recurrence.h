#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cpu {

// The call takes the op's five operands, as contiguous float32, and then its two parameters.
loop::Source generate_recurrence(const ir::Node& call, const TargetTraits& target);

}  // namespace kiln::cpu
