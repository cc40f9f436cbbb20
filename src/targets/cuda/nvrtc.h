// Runs NVRTC, which is opened at run time.
#pragma once

#include <string>

namespace kiln::cuda {

// Gives a cubin with its PTX, or that alone if NVRTC is older than the architecture.
// With `is_specific`, the source may use instructions that later architectures lack.
std::string compile_cuda(const std::string& source, int architecture, bool is_specific);
std::string identify_nvrtc();

}  // namespace kiln::cuda
