#pragma once

#include "ir/target.h"
#include "loop/source.h"

namespace kiln::cpu {

// For a call of ir/attention.h.
loop::Source generate_attention(const ir::Node& call, const Target& target);

}  // namespace kiln::cpu
