#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines InstructionKind, decode, find_calls and find_uses.
void bind_bytecode(nanobind::module_& module);

}  // namespace kiln::python
