// A product of a few rows with quantized weights, which go from memory through registers to tensor
// cores, and are decoded on the way.
#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cuda {

// Gives nothing unless a factor is decoded in units that suit. A block has `threads`, if that is
// not zero.
std::optional<loop::Source> write_streamed_product(const loop::Kernel& kernel,
                                                   const TargetTraits& target, int threads = 0);

}  // namespace kiln::cuda
