// A product with a small result and a long depth, such as the gradient of a narrow layer's weight.
#pragma once

#include "select/heavy_op.h"

namespace kiln::cpu {

// Gives how many parts the depth is best cut into, which is 1 for any other product.
int64_t parts_of_depth(const select::HeavyOp& op);

// Sums the products of the parts. A thread then packs only the steps that it multiplies, and those
// are mostly the rows that it has just made.
ir::Term product_in_parts(const select::HeavyOp& op, int64_t parts);

}  // namespace kiln::cpu
