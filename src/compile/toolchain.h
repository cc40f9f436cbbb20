// Turns source into machine code.
#pragma once

#include <string>

#include "ir/target.h"

namespace kiln {

// Through the compiler that CC names, or `cc`.
std::string compile_c(const std::string& source);

// Through NVRTC, for a compute capability such as 90.
std::string compile_cuda(const std::string& source, int architecture);

// The machine that this process runs on.
Target detect_target(Device device, int cpu_threads);

}  // namespace kiln
