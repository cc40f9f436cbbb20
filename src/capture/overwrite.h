#pragma once

#include "ir/build.h"

namespace kiln::capture {

// `base` with element i of `part` at `map`(i). No two may land on one place.
ir::Term overwritten(ir::Term base, ir::Term part, const Exprs& map);

}  // namespace kiln::capture
