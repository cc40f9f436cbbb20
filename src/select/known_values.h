// What can be told of a value that is made from positions and constants alone.
#pragma once

#include "ir/graph.h"

namespace kiln::select {

// Says whether each element of these floats is zero, whatever the inputs and the sizes.
bool is_always_zero(const ir::Node& floats);

}  // namespace kiln::select
