// A kernel over rows can add up columns as it goes, so that a norm's backward reads its operands
// once. Each block of threads takes every so-manyth row, and another kernel adds the blocks' sums.
#pragma once

#include "loop/split.h"

namespace kiln::loop {

// How many a multiprocessor holds.
inline constexpr int kThreadsAt128Registers = 512;

// The threads that share a row of such a kernel, and a block.
struct Carriers {
  explicit Carriers(int64_t row_length);

  int in_a_row;
  int in_a_block;
};

// `kernels` are one over rows, and those that finish the sums which it carries. Gives the first the
// sweep of `columns`, and appends the rest, unless they do not fit together or would gain nothing.
bool carry_column_sums(std::vector<Kernel>& kernels, const Kernel& columns, const Target& target,
                       const NewBuffer& new_buffer);

}  // namespace kiln::loop
