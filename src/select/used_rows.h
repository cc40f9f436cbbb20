// A model often reads only some rows of its last layers' results, such as the last token's or a
// class token's. Products and row-wise work that feed nothing else are then done for those alone.
#pragma once

#include "ir/graph.h"

namespace kiln::select {

// Gives null if nothing changes.
std::unique_ptr<ir::Graph> keep_used_rows(const ir::Graph& imported);

}  // namespace kiln::select
