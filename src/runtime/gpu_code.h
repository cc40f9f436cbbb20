// A GPU's binary holds a cubin, and the PTX from which the driver can make one for a newer GPU.
#pragma once

#include <string>
#include <string_view>

namespace kiln {

std::string join_gpu_code(std::string_view cubin, std::string_view ptx, int architecture);

// Gives the part for a GPU of this compute capability, or all of a binary that has only one.
std::string_view gpu_code_for(std::string_view binary, int compute_capability);

}  // namespace kiln
