// Chooses what runs a heavy op on a CPU.
#pragma once

#include "select/heavy_op.h"

namespace kiln::cpu {

select::Results choose(const select::HeavyOp& op);

}  // namespace kiln::cpu
