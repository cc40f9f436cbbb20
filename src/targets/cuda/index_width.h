// Whether a kernel can do its arithmetic on indices in 32 bits, which a GPU does much faster.
#pragma once

#include "targets/cuda/launch_shape.h"

namespace kiln::cuda {

bool fits_32_bits(const loop::Kernel& kernel, const LaunchShape& shape);

// A value made of sizes alone, such as a seed, is 64 bits wide whatever the indices are.
inline bool is_plain_number(const loop::Instruction& instruction) {
  return instruction.code == loop::Code::kIndex && !instruction.expr.uses_indices();
}

}  // namespace kiln::cuda
