#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines Types, Arguments and Guards.
void bind_guards(nanobind::module_& module);

}  // namespace kiln::python
