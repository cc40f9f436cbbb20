// PyTorch's flash attention, in place of an op that eager gave to another library. It takes no
// mask, and its causal one ends at the last key.
#pragma once

#include "select/attention.h"
#include "targets/cuda/select/select.h"

namespace kiln::cuda {

// Takes the query, the keys and the values. Returns the result and its log-sum-exp.
std::vector<ir::Value> flash_attention(const HeavyOp& op, const select::Attention& own,
                                       std::span<const Argument> operands,
                                       const select::TensorType& log_sum);

// Takes the result's gradient, the same three, the result, and its log-sum-exp.
std::vector<ir::Value> flash_attention_backward(const HeavyOp& op, const select::Attention& own,
                                                std::vector<Argument> operands);

}  // namespace kiln::cuda
