#pragma once

#include "ir/target.h"
#include "kernel/source.h"

namespace kiln::cpu {

// For a call of ir/attention.h.
kernel::Source generate_attention(const ir::Node& call, const Target& target);

}  // namespace kiln::cpu
