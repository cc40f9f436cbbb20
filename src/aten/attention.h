// What the lowerings of attention share.
#pragma once

#include "aten/lowering.h"

namespace kiln::aten {

// The positions of an attention op's arguments.
struct AttentionForm {
  static constexpr size_t kAbsent = 99;

  size_t query;  // the keys and values follow it
  size_t mask;
  size_t dropout;  // whether it is causal follows it
  size_t scale;
  // The library that serves the op takes many milliseconds over each shape that is new to it.
  bool plans_each_shape = false;
};

// Tensors are [batch, heads, rows, width]. Throws Unsupported for dropout, and for shapes that do
// not fit together.
struct Attention {
  Attention(const Args& a, AttentionForm form);

  // Takes keys and values from before a model repeated them for each head of a group, if it did.
  bool undo_repeats();
  // A mask in memory, broadcast to the scores.
  Argument spread_mask(Argument in_memory) const;
  // Of the call that becomes a kernel: see ir/kernel_calls.h.
  Call call(std::string_view name, std::vector<Argument> tensors) const;

  Term query;
  Term key;
  Term value;
  Term mask;  // or null
  Shape scores;
  double scale = 1;
  bool is_causal;
};

// Argument `i` as eager lays it out, with that layout spelled out.
Argument as_in_eager(const Args& a, size_t i);

// The first results of an op that a GPU's libraries would otherwise serve.
Results attend_on_gpu(const Args& a, AttentionForm form);
// Its operands start with the gradient, query, keys, values, result and log-sum-exp.
Results attend_backward_on_gpu(const Args& a, AttentionForm form);

}  // namespace kiln::aten
