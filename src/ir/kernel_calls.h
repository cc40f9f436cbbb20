// Calls that the compiler turns into kernels, so that no program holds them.
#pragma once

#include "runtime/call.h"

namespace kiln::ir {
namespace attention {

// (query, key, value, mask or None, scale, is causal) -> the result, and each row's log-sum-exp.
// Tensors are float32 [batch, heads, rows, width] with a last stride of 1. Keys may have fewer
// heads. A GPU takes 16-bit floats whose rows are aligned to 16 bytes, and a mask whose rows are
// padded to a multiple of that.
inline constexpr std::string_view kForward = "kiln.attention";
// (the same, result, log-sum-exp, the result's gradient) -> the gradients of the first three.
// In place of the result, a GPU takes each row's sum of the result times its gradient, and it
// takes the transposed mask last. It gives the keys' and the values' gradients for each query head.
inline constexpr std::string_view kBackward = "kiln.attention_backward";

// As in cpu/prelude/attention.c and cuda/prelude/heads.cu.
inline constexpr int64_t kWidestHead = 256;
inline constexpr int64_t kQueriesInABlock = 64;

}  // namespace attention

// (contiguous rows, whether the largest come first) -> the first positions of each row, once
// sorted.
inline constexpr std::string_view kSelect = "kiln.select";

inline bool becomes_kernel(const Call& call) {
  return call.name == attention::kForward || call.name == attention::kBackward ||
         call.name == kSelect;
}

}  // namespace kiln::ir
