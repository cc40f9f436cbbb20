// Runs the machine's C compiler.
#pragma once

#include <string>

namespace kiln::cpu {

// Gives a shared object. Level 0 is this very processor.
std::string compile_c(const std::string& source, int level);
// Gives the command that CC names, as it is written.
std::string c_compiler_command();
// Gives text that differs whenever the compiler, or the processor that it compiles for, does.
std::string identify_c_compiler();

}  // namespace kiln::cpu
