// A product with a short side is bound by memory, however large the others grow. So where a size
// varies, a GPU does it in a kernel of Kiln's own. That needs no new choice of algorithm for each
// size, a CUDA graph can patch it, and its neighbours fuse with it.
#pragma once

#include "targets/cuda/select/select.h"

namespace kiln::cuda {

bool is_thin_and_varies(const HeavyOp& op, Term left, Term right);
// Multiplies two widened matrices.
Term thin_product(const HeavyOp& op, Term left, Term right);

}  // namespace kiln::cuda
