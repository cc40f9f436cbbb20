// Reductions over sliding windows, such as depthwise convolutions.
#pragma once

#include "loop/kernel.h"

namespace kiln::loop {

// The most taps in a window's row that a kernel unrolls. With more, it runs out of registers.
inline constexpr int64_t kWidestWindow = 9;

bool has_windows(const Kernel& kernel);
// The same kernel, with each row of a window written out and a few neighbouring windows to an
// iteration, so that they share their loads.
Kernel unroll_windows(const Kernel& kernel);

}  // namespace kiln::loop
