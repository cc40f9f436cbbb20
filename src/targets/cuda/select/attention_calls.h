// Builds the calls of Kiln's kernels for attention, and what they read.
#pragma once

#include "targets/cuda/attention/call.h"
#include "targets/cuda/select/select.h"

namespace kiln::cuda {

bool has_aligned_rows(const Layout& layout);
// Both give [batch, heads, rows, width] from where it lies, if that suits the kernels. Otherwise
// the second gives a copy.
std::optional<Argument> window_on_source(Term x);
Argument heads_operand(Term x);
// Its rows are padded to whole chunks. Layers with one bias share the copy.
Argument bias_operand(Term bias);

// Whether Hopper's kernels can serve the call's query, keys and values, and are worth starting.
bool suits_pipeline(const AttentionCall& call, const TargetTraits& target);

// Both tell the kernel which squares of scores a mask hides or leaves alone.
void show_by_bits(AttentionCall& call, Term mask);
// The tensors are the query, the keys, the values and any gradient. It also says whether those
// allow hidden squares to be left out, and does nothing where that is unlikely to pay.
void show_by_bias(AttentionCall& call, Term bias, const std::vector<Term>& tensors);
// Eager multiplies what is hidden too, so nothing is left out unless these are all finite.
void skip_if_finite(AttentionCall& call, const std::vector<Term>& tensors);

// Describes a float32 for each query.
select::TensorType per_query(Term query);
// Describes a tensor of this shape whose heads and rows are in the order of `like`'s.
select::TensorType heads_type(Term x, const Shape& shape, const Argument& like);

// Gives the result, its log-sum-exp, and any rest of that.
std::vector<ir::Value> attend(Term query, const AttentionCall& call,
                              const select::TensorType& result);

// Gives the result alone, by the kernels for few queries.
Term attend_in_parts(Term query, AttentionCall call, const select::TensorType& result,
                     const TargetTraits& target);

// The call must have the forward's operands, the gradient and the numbers for each query. Gives the
// three gradients, for the heads that `types` have. With `keeps_softmax`, the softmax's follows.
std::vector<Term> differentiate(Term query, AttentionCall call, const select::ResultTypes& types,
                                const TargetTraits& target, bool keeps_softmax = false);

}  // namespace kiln::cuda
