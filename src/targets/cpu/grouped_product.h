// The products of a mixture of experts: one for each group, whose size comes from data.
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cpu {

// The call takes the left matrices, the right ones and the int32 offsets, as in ir/heavy.h.
loop::Source generate_grouped_product(const ir::Node& call, const TargetTraits& target);

}  // namespace kiln::cpu
