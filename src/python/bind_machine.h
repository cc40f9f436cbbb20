// The toolchains, the GPU and the cache folder.
#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

void bind_machine(nanobind::module_& module);

}  // namespace kiln::python
