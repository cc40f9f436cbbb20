#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines call_within and Patch.
void bind_scopes(nanobind::module_& module);

}  // namespace kiln::python
