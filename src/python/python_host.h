// The host over CPython. Its caller holds the interpreter's lock.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/host.h"
#include "runtime/program.h"

namespace kiln::python {

// `services` is the module kiln._programs.host, and `constants` are what the program's calls name
// by number.
std::unique_ptr<Host> make_host(const Program& program, const nanobind::object& services,
                                const nanobind::list& constants);

}  // namespace kiln::python
