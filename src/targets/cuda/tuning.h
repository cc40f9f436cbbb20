// The rules by which fusion shapes kernels for a GPU: see TargetTraits for the four functions.
#pragma once

#include "loop/kernel.h"

namespace kiln::cuda {

// A multiprocessor holds so many threads of 128 registers each.
inline constexpr int kThreadsAt128Registers = 512;

// The threads that share a row, and a block, in a kernel that carries column sums.
struct Carriers {
  explicit Carriers(int64_t row_length);

  int in_a_row;
  int in_a_block;
};

int64_t parts_per_row(int64_t processors, int64_t rows, int64_t length, bool along_memory);
int64_t column_sum_parts(int64_t processors, int64_t rows, int64_t length, int64_t sums);
bool prefers_one_sweep(const loop::Kernel& kernel);
bool is_light(const loop::Kernel& kernel);

// Says whether it is an input, such as a parameter, that the program does not change.
bool is_weight(const ir::Node& buffer);
// Many such weights would drive all else out of the cache.
bool is_large_weight(const ir::Node& buffer);
// Says whether a reduction reads each element of a large weight once, by this load.
bool streams_weight(const loop::Kernel& kernel, const loop::Instruction& load);

}  // namespace kiln::cuda
