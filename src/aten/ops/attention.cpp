// Fused attention goes to PyTorch's libraries.
#include "aten/lowering.h"

namespace kiln::aten {

void add_attention(Registry& ops) {
  for (const char* kind :
       {"flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"}) {
    // What follows the result and its log-sum-exp only describes dropout, for the backward op.
    ops.add_library(cat("_scaled_dot_product_", kind), 2);
    ops.add_library(cat("_scaled_dot_product_", kind, "_backward"), 4);
  }
}

}  // namespace kiln::aten
