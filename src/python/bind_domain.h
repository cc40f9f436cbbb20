#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

#include "sym/expr.h"

namespace kiln::python {

// Python holds expressions over sizes as their text.
Exprs parse_sizes(const std::vector<std::string>& texts, sym::Context& context);

// Defines Domain, and the search for what several leave uncovered.
void bind_domain(nanobind::module_& module);

}  // namespace kiln::python
