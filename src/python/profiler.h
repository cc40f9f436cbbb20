#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines Profiler.
void bind_profiler(nanobind::module_& module);

}  // namespace kiln::python
