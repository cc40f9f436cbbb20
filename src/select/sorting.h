#pragma once

#include "select/heavy_op.h"

namespace kiln::select {

// Sorts by the target's own kernel, which takes contiguous rows and whether the largest come first,
// and gives the first positions of each row. It throws Unsupported for longer rows than it serves.
// A stable sort of fewer than `most_quick` elements is quicker there than in PyTorch.
Results sort_by_kernel(const HeavyOp& op, int64_t longest_row, int64_t most_quick);

}  // namespace kiln::select
