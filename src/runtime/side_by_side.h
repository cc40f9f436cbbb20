// Finds the steps that need not wait for each other. A small product leaves most of a GPU idle, so
// a CUDA graph runs a few of them at once. On a CPU, short kernels share one start of the threads.
#pragma once

#include "runtime/program.h"

namespace kiln {

// For each of the segment's steps, the last one that may run at the same time. A step's buffers
// must keep their memory until then.
std::vector<int> last_beside_each(const Program& program, const Segment& segment);

inline constexpr int kMostCpuKernelsAtOnce = 6;

// For each step, the last one up to which all are CPU kernels that may run at the same time.
std::vector<int> last_together_on_cpu(const Program& program);

}  // namespace kiln
