#pragma once

#include "ir/target_traits.h"
#include "loop/source.h"

namespace kiln::cpu {

// These two are as in prelude/attention.c.
inline constexpr int64_t kWidestHead = 256;
inline constexpr int64_t kQueriesInABlock = 64;

// The call takes the query, the keys, the values, a mask or None, the scale, and whether it is
// causal. A backward one also takes the output, its log-sum-exp and its gradient. Tensors have a
// last stride of 1. They are float32, but that a forward call's queries, keys, values and output
// may all be of one narrower type.
loop::Source generate_attention(const ir::Node& call, const TargetTraits& target);

}  // namespace kiln::cpu
