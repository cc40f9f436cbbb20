// Spreads long rows over processors: one kernel reduces parts of each row, another combines them.
#pragma once

#include "ir/target_traits.h"
#include "loop/kernel.h"

namespace kiln::loop {

// How a kernel's rows lie in memory.
struct RowOrder {
  explicit RowOrder(const Kernel& kernel);

  // See interleaved_run. Each place in such a run is reduced apart, like a column.
  int64_t run;
  bool along_memory;
};

// Into how many parts to cut each row; 1 keeps rows whole.
int64_t parts_per_row(const TargetTraits& target, int64_t rows, int64_t length, RowOrder order);

// Makes a buffer for partial results.
using NewBuffer = std::function<const ir::Node*(DType, Expr elements)>;

// For a kernel whose elements do not depend on its reductions.
std::pair<Kernel, Kernel> split_rows(const Kernel& kernel, int64_t parts,
                                     const NewBuffer& new_buffer);

// Rewrites each sum of squared deviations as two sums, the mean's and the squares'.
Kernel expand_deviations(const Kernel& kernel);

// Gives a row's squared deviations, from those of each part, its sum and its length.
int combine_deviations(Builder& out, int deviations, int sum, int length, Expr row_length);

}  // namespace kiln::loop
