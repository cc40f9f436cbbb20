#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

// Defines Observer.
void bind_observer(nanobind::module_& module);

}  // namespace kiln::python
