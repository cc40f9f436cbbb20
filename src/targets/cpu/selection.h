#pragma once

#include "ir/target.h"
#include "loop/source.h"

namespace kiln::cpu {

// For a call of ir::kSelect.
loop::Source generate_selection(const ir::Node& call, const Target& target);

}  // namespace kiln::cpu
