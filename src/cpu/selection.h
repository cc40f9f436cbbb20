#pragma once

#include "ir/target.h"
#include "kernel/source.h"

namespace kiln::cpu {

// For a call of ir::kSelect.
kernel::Source generate_selection(const ir::Node& call, const Target& target);

}  // namespace kiln::cpu
