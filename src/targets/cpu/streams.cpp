#include "targets/cpu/streams.h"

#include <algorithm>

#include "loop/axes.h"
#include "loop/sweeps.h"

namespace kiln::cpu {
namespace {

using loop::Code;
using loop::Instruction;
using loop::Kernel;

constexpr int64_t kLongStream = 1 << 16;
constexpr int64_t kStreams = 4;
constexpr int64_t kFewestRows = 256;
constexpr size_t kLongestBody = 48;

// Whether its rows may run in any order, and each only adds up what it reads once.
bool has_plain_rows(const Kernel& kernel) {
  const auto forbids = [](const Instruction& own) {
    return own.is_check() || own.accumulates || own.code == Code::kScan;
  };
  return kernel.parallel_count() > 0 && kernel.parallel_count() + 1 == std::ssize(kernel.axes) &&
         std::ranges::none_of(kernel.body, forbids) && !kernel.stores_elements() &&
         !kernel.row_length().uses_indices() && loop::Sweeps(kernel).count() == 1;
}

// Only inputs count: what a kernel has just written is best read by the thread that wrote it.
int64_t count_streams(const Kernel& kernel, int rows) {
  return std::ranges::count_if(kernel.body, [&](const Instruction& load) {
    return is_long_stream(kernel, load, rows + 1) && load.expr.uses(kernel.axes[rows].variable) &&
           loop::storage_of(load.buffer)->prim == ir::Prim::kInput;
  });
}

}  // namespace

bool is_long_stream(const Kernel& kernel, const Instruction& load, int axis) {
  if (load.code != Code::kLoad || !loop::dependencies(load).empty()) return false;
  const Expr step = loop::stride_along(load.expr, kernel.axes[axis].variable);
  return step && step.is(1) && element_count(load.buffer)->hint >= kLongStream;
}

Kernel interleave_rows(const Kernel& kernel) {
  if (kernel.body.size() > kLongestBody || !has_plain_rows(kernel)) return kernel;
  const int rows = kernel.parallel_count() - 1;
  const Expr extent = kernel.axes[rows].extent;
  const int64_t streams = count_streams(kernel, rows);
  if (streams == 0 || streams > kStreams / 2 || extent->lo < kFewestRows) return kernel;
  const int64_t parts = kStreams / streams;
  if (!sym::is_multiple(extent, parts) && loop::Sweeps(kernel).works_in_place()) return kernel;

  Kernel result{.context = kernel.context, .device = kernel.device, .axes = kernel.axes};
  const Expr apart = sym::ceil_div(extent, parts);
  result.axes[rows] = {kernel.context->index(sym::Role::kAxis, rows, apart), apart};
  Exprs axes;
  for (const loop::Axis& axis : result.axes) axes.push_back(axis.variable);
  loop::Builder out(result);
  for (int64_t part = 0; part < parts; ++part) {
    // The last part steps back to fit, and so may store some results a second time.
    axes[rows] = result.axes[rows].variable + (part + 1 < parts ? apart * part : extent - apart);
    loop::Transplant(kernel, out, axes).copy_effects();
  }
  return result;
}

}  // namespace kiln::cpu
