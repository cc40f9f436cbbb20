// Spells out the products of 8-bit matrices that ATen has ops for, with the product primitive.
#pragma once

#include "select/heavy_op.h"

namespace kiln::select {

// The target must be one that decodes factors. It throws Unsupported where sums would be inexact.
Term as_decoded_product(const HeavyOp& op);

}  // namespace kiln::select
