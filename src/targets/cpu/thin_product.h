// A product with a few rows on one side, as in decoding a small batch. Its time goes to reading the
// other operand, so that is read once, in its own order and type, and nothing is packed.
#pragma once

#include "targets/cpu/product_writer.h"

namespace kiln::cpu {

// 1 at the sizes for which the product is thin, and otherwise 0.
Expr thinness(const ProductWriter& writer);

// Returns the number of items.
Expr write_thin_product(ProductWriter& writer);

}  // namespace kiln::cpu
