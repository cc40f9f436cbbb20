// NVIDIA's GPUs, for which Kiln generates CUDA C.
#pragma once

#include "targets/target.h"

namespace kiln::cuda {

std::shared_ptr<const Target> make_target();

// This one gives no matrix product to a library, so that a benchmark can race the two.
std::shared_ptr<const Target> make_generating_target();

// This one serves the host's tensors too, and has `emulator` make each unit into CPU kernels whose
// work items are blocks. It tests the GPU's code without a GPU.
std::shared_ptr<const Target> make_emulated_target(std::function<std::string(const Unit&)> emulator,
                                                   int multiprocessors);

}  // namespace kiln::cuda
