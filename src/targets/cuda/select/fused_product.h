// Weighs a pipelined product with its epilogue against a library's product and a kernel after it.
#pragma once

#include "targets/cuda/select/select.h"

namespace kiln::cuda {

bool gains_by_fusing(const HeavyOp& matrix_product);

}  // namespace kiln::cuda
