// A small product leaves most of a GPU idle, so a CUDA graph runs a few of them at once.
#pragma once

#include "runtime/program.h"

namespace kiln {

// The end of the steps from `first` on, and before `limit`, that may run at once. Their buffers
// must not take turns in a slot meanwhile.
int end_of_side_by_side(const Program& program, int first, int limit);

}  // namespace kiln
