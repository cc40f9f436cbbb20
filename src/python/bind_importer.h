#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines Importer, and the classes of its arguments.
void bind_importer(nanobind::module_& module);

}  // namespace kiln::python
