// Chooses what runs a heavy op on a GPU. Each kind of op has a file.
#pragma once

#include "select/heavy_op.h"

namespace kiln::cuda {

using ir::Role;
using ir::Term;
using ir::Unsupported;
using select::HeavyOp;
using select::Results;

Results choose_matrix_product(const HeavyOp& op);
Results choose_convolution(const HeavyOp& op);
Results choose_convolution_backward(const HeavyOp& op);
Results choose_attention(const HeavyOp& op);
Results choose_attention_backward(const HeavyOp& op);

// Lets the float32 products of widened 16-bit attention use tensor cores, in a prepared graph.
void speed_up_spelled_attention(ir::Graph& graph);

}  // namespace kiln::cuda
