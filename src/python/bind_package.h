#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines Package, and what makes one.
void bind_package(nanobind::module_& module);

}  // namespace kiln::python
