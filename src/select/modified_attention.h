// Finds attention that is spelled out around a function of its scores, as flex_attention is:
//
//   softmax(where(mask, function(query @ key.mT), -inf)) @ value
//
// Attention that is written by hand is the same, and so is PyTorch's own form for a bias that no
// library takes. The mask may be missing. The products are batches of [batch * heads] matrices,
// and the rest has that shape too, or four dimensions.
#pragma once

#include "ir/graph.h"

namespace kiln::select {

// Products are given by their heavy nodes. Those of a backward pass are null where it lacks them.
struct ModifiedAttention {
  struct Pass {
    const ir::Node* gradient;             // of the result
    const ir::Node* of_modified;          // the softmax's gradient
    const ir::Node* of_scores = nullptr;  // what the function's derivative makes of that
    const ir::Node* for_query = nullptr;
    const ir::Node* for_turned_key = nullptr;
    const ir::Node* for_value = nullptr;
  };

  // Gives where the values around the softmax have the score at this index into `shape`.
  Exprs place(Exprs index) const;

  Shape shape;  // [batch, heads, queries, keys]
  const ir::Node* scores;
  const ir::Node* modified;
  const ir::Node* mask = nullptr;
  const ir::Node* result;
  std::vector<Pass> passes;
  // If the function only multiplies by a number and perhaps adds a bias, and its derivatives only
  // multiply by that number, these are which.
  std::optional<double> factor;
  const ir::Node* bias = nullptr;
  bool rounds_biased = false;  // to the bias's own type
  bool mask_hides = false;     // where it is true, as masked_fill's does
  // A query that sees no key then gives zeros, and otherwise NaN.
  bool is_safe = false;
};

std::vector<ModifiedAttention> find_modified_attention(const ir::Graph& imported);

// Where an element comes from, before it was moved.
struct Reading {
  const ir::Node* source;
  Exprs index;

  bool operator==(const Reading& other) const;
  // As if the source were contiguous.
  Expr address() const;
};

Reading follow_moves(const ir::Node* value, Exprs index, bool passes_casts = false);

// The call that a heavy node or a result stands for, or else the node itself.
const ir::Node* maker_of(const ir::Node* value);

}  // namespace kiln::select
