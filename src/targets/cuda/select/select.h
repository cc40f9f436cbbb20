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
Results choose_quantized_product(const HeavyOp& op);
Results choose_grouped_product(const HeavyOp& op);
Results choose_convolution(const HeavyOp& op);
Results choose_convolution_backward(const HeavyOp& op);
Results choose_attention(const HeavyOp& op);
Results choose_attention_backward(const HeavyOp& op);
Results choose_sort(const HeavyOp& op);

// These give an operand of attention's kernel, which serves each head and row that it has one for.
Argument spread_over_heads(Term x);
// Its rows are padded to whole chunks. Layers with one mask share the copy.
Argument mask_in_chunks(Term mask);

// Gives null if there is none that the kernel can serve: see select/modified_attention.h.
std::unique_ptr<ir::Graph> fuse_modified_attention(const ir::Graph& imported, Device device,
                                                   const TargetTraits& target);

// Lets the float32 products of widened 16-bit attention use tensor cores, in a prepared graph.
void speed_up_spelled_attention(ir::Graph& graph);

}  // namespace kiln::cuda
