// The compilers that turn generated source into machine code, and the machine that it is for.
#pragma once

#include <string>

#include "ir/target.h"

namespace kiln {

// A shared object.
std::string compile_c(const std::string& source, int level);
// A cubin; or PTX for the driver to finish, if NVRTC is older than the architecture.
std::string compile_cuda(const std::string& source, int architecture);

// The command that CC names, as it is written.
std::string c_compiler_command();
// Text that differs whenever the compiler, or the processor that it compiles for, does.
std::string identify_c_compiler();
std::string identify_nvrtc();
// A digest of Kiln's own sources.
std::string_view build_id();

// `architecture` is as in Target, and 0 for that of this machine.
Target detect_target(Device device, int cpu_threads, int architecture);

}  // namespace kiln
