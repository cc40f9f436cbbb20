// A file from which a failed compilation can be run again: a line of options, and then tensor IR.
// It holds no weights and none of the user's code.
#pragma once

#include "compile/compiler.h"

namespace kiln {

// Returns the sentence that tells the user of it.
std::string save_reproducer(std::string_view graph, const CompileOptions& options);

std::pair<std::string_view, CompileOptions> read_reproducer(std::string_view text);

}  // namespace kiln
