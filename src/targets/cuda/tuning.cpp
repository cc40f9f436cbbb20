#include "targets/cuda/tuning.h"

#include <algorithm>

#include "base/integers.h"
#include "loop/axes.h"

namespace kiln::cuda {
namespace {

using loop::Code;
using loop::Instruction;
using loop::Kernel;

// So many fit a thread's 128 registers.
constexpr int64_t kElementsOfAThread = 24;
constexpr int64_t kSumsOfAThread = 48;

}  // namespace

Carriers::Carriers(int64_t row_length)
    : in_a_row(static_cast<int>(power_of_two(ceil_div(row_length, kElementsOfAThread)))),
      // Only rows within one warp can add their sums together.
      in_a_block(in_a_row <= 32 ? 256 : in_a_row) {}

int64_t parts_per_row(int64_t processors, int64_t rows, int64_t length, bool along_memory) {
  if (along_memory) {
    if (length <= 32768 || rows >= 2 * processors) return 1;
    return std::min(ceil_div(8 * processors, rows), length / 8192);
  }
  // A block covers up to 256 neighbouring rows, 16 bytes a thread.
  const int64_t blocks = ceil_div(rows, 256);
  if (length <= 128 || rows * length <= (1 << 17) || blocks >= 2 * processors) return 1;
  const int64_t shortest = std::max<int64_t>(32, 8192 / std::min<int64_t>(rows, 256));
  return std::min(ceil_div(4 * processors, blocks), length / shortest);
}

int64_t column_sum_parts(int64_t processors, int64_t rows, int64_t length, int64_t sums) {
  constexpr int64_t kLanes = 8;
  constexpr int64_t kShortestRow = 64;
  // With fewer, the partial sums would be as much traffic as is saved.
  constexpr int64_t kFewestRowsOfABlock = 8;
  if (length < kShortestRow || length % kLanes != 0) return 0;
  const Carriers threads(length);
  const int64_t blocks = processors * kThreadsAt128Registers / threads.in_a_block;
  const bool fits = threads.in_a_row <= kThreadsAt128Registers &&
                    sums * round_up(ceil_div(length, threads.in_a_row), kLanes) <= kSumsOfAThread;
  return fits && rows >= blocks * kFewestRowsOfABlock ? blocks : 0;
}

bool prefers_one_sweep(const Kernel& kernel) {
  constexpr int64_t kBytesInRegisters = 128 << 10;
  constexpr int64_t kColumnInRegisters = 64;
  // A kernel that stores no elements need keep none, and so can stream any row that is worth it.
  constexpr int64_t kShortestStreamed = 512;
  if (!kernel.has(Code::kReduce) || kernel.is_product()) return false;
  int64_t widest = 0;
  for (const Instruction& own : kernel.body) {
    if (own.code == Code::kReduce && own.dtype != DType::kF32) return false;
    if (own.code == Code::kLoad && own.expr.uses(kernel.axes.back().variable))
      widest = std::max<int64_t>(widest, bytes_of(own.dtype));
  }
  if (!rows_run_along_memory(kernel)) return kernel.row_length()->hint > kColumnInRegisters;
  return kernel.row_length()->hint * widest >
         (kernel.stores_elements() ? kBytesInRegisters : kShortestStreamed);
}

bool is_light(const Kernel& kernel) {
  constexpr double kMostBytes = 16 << 20;
  const double iterations = static_cast<double>(kernel.row_count()->hint) *
                            static_cast<double>(kernel.row_length()->hint);
  double bytes = 0;
  for (const Instruction& access : kernel.body) {
    if (!access.is_access()) continue;
    bytes += std::min(iterations, static_cast<double>(element_count(access.buffer)->hint)) *
             bytes_of(access.dtype);
  }
  return !kernel.is_product() && kernel.parts == 0 && bytes <= kMostBytes &&
         iterations <= kMostBytes;
}

bool is_weight(const ir::Node& buffer) {
  return buffer.prim == ir::Prim::kInput && buffer.stable && !buffer.may_change;
}

bool is_large_weight(const ir::Node& buffer) {
  constexpr int64_t kFewestBytes = 1 << 20;
  return is_weight(buffer) && element_count(&buffer)->hint * bytes_of(buffer.dtype) >= kFewestBytes;
}

bool streams_weight(const Kernel& kernel, const Instruction& load) {
  return kernel.has(Code::kReduce) && !kernel.is_product() && !kernel.stores_elements() &&
         is_large_weight(*load.buffer) &&
         element_count(load.buffer)->hint == kernel.row_count()->hint * kernel.row_length()->hint;
}

}  // namespace kiln::cuda
