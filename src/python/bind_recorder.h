#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines Recorder, and what turns its traces into graphs.
void bind_recorder(nanobind::module_& module);

}  // namespace kiln::python
