// Programs: running them, and what they say of themselves.
#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

void bind_program(nanobind::module_& module);

}  // namespace kiln::python
