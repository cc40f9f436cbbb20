// Convolutions in which each channel has a window of its own.
#pragma once

#include "targets/cuda/select/select.h"

namespace kiln::cuda {

bool is_depthwise(const HeavyOp& op);
// Whether it is a reduction whose neighbouring windows can share their loads.
bool slides_windows(const HeavyOp& op);

// For one that slides its windows. cuDNN takes a third of a second to build a kernel for each
// shape, and so keeps only the weights whose sums would not fit a thread's registers.
Results depthwise_backward(const HeavyOp& op);

}  // namespace kiln::cuda
