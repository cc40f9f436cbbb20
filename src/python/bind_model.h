#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines Model and Instance, which are the C runtime's own and need no PyTorch.
void bind_model(nanobind::module_& module);

}  // namespace kiln::python
