// The kernels for attention and sorting, whose loops are written by hand.
#pragma once

#include "loop/source.h"

namespace kiln::cuda {

// These two are as in prelude/heads.cu.
inline constexpr int64_t kWidestHead = 256;
inline constexpr int64_t kQueriesInABlock = 64;
// The gradients of wider ones do not fit a thread's registers.
inline constexpr int64_t kWidestTrainedHead = 128;

// Attention takes the query, the keys, the values, a mask or None, the scale, and whether it is
// causal. Tensors are 16-bit floats whose rows are aligned to 16 bytes, and a mask's rows are
// padded to a multiple of that. The backward also takes each row's sum of the output times its
// gradient, the log-sum-exp, that gradient, and any mask transposed. It gives the keys' and the
// values' gradients for each query head.
//
// A last list makes it modified attention, whose mask is of bools. The list holds another with the
// spans that blocks of queries see, and in the backward those of keys; and then the scores'
// function and any derivative, each as its text, its tensors and its sizes.
loop::Source write_call(const ir::Node& call);

}  // namespace kiln::cuda
