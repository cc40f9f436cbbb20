// PyTorch's flash attention, in place of an op that eager gave to another library. It takes no
// mask, and its causal one ends at the last key.
#pragma once

#include "aten/attention.h"

namespace kiln::aten {

// Of the query, the keys and the values. Returns the result and its log-sum-exp.
std::vector<ir::Value> flash_attention(const Args& a, const Attention& own,
                                       std::span<const Argument> operands,
                                       const TensorType& log_sum);

// Of the result's gradient, the same three, the result, and its log-sum-exp.
std::vector<ir::Value> flash_attention_backward(const Args& a, const Attention& own,
                                                std::vector<Argument> operands);

}  // namespace kiln::aten
