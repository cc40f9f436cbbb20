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

// Gives null if there is none that the kernel can serve: see select/modified_attention.h.
std::unique_ptr<ir::Graph> fuse_modified_attention(const ir::Graph& imported, Device device,
                                                   const TargetTraits& target);

// Gives one row of integers in order, as int64, and their positions. Its work grows with the square
// of the length, so it suits no more than kLongestMergedRow.
inline constexpr int64_t kLongestMergedRow = 1 << 16;
std::vector<ir::Value> sort_by_merging(Term keys, bool descends);

// Has long rows that are added into a table sorted by their places, and then summed without
// atomics.
void sum_scattered_rows_in_order(ir::Graph& graph, Device device);

// Has reductions over a matrix's rows read a padded copy of it, if there is one.
void sum_padded_columns(ir::Graph& graph);

// By id: whether anything sees more of the value than 16 bits.
std::vector<bool> find_seen_whole(const ir::Graph& graph);
// Lets the float32 products of widened 16-bit attention use tensor cores, in a prepared graph.
void speed_up_spelled_attention(ir::Graph& graph);

}  // namespace kiln::cuda
