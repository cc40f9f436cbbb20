#include "targets/cuda/launch_shape.h"

#include <algorithm>

#include "base/integers.h"
#include "loop/axes.h"
#include "targets/cuda/kept_values.h"
#include "targets/cuda/tuning.h"

namespace kiln::cuda {
namespace {

using loop::Code;
using loop::Instruction;
using loop::Kernel;
using loop::kNone;

constexpr int64_t kBlock = 256;
constexpr int64_t kLargestBlock = 1024;
constexpr int kMaxLanes = 8;
constexpr int kMaxUnrolled = 8;
constexpr int kMostSums = 100;
// Units for each thread. A row that is read once, and leaves only sums, takes fewer threads, since
// combining their results would otherwise be much of the work.
constexpr int kUnitsToKeep = 3;
constexpr int kUnitsToStream = 4;
constexpr int64_t kGrowth = 8;
constexpr int kRegisterBytes = 256;  // of each thread, that loads may occupy

// Rows of an odd length may lie in padded ones, as a library's logits do. If they are only read,
// whole units can be loaded, and the lanes past the end left out.
bool may_overhang(const Kernel& kernel, int axis, int width) {
  const loop::Axis& along = kernel.axes[axis];
  if (!along.reduced || !along.extent.constant() || kernel.stores_elements()) return false;
  const loop::Lanes lanes(kernel, axis, width);
  bool gains = false;
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const Instruction& own = kernel.body[id];
    if (own.is_check() && lanes.varies(id)) return false;
    if (!lanes.is_aligned(id)) continue;
    // One that is the same for all rows, such as a bias, can be read element by element.
    if (holds_whole_units(*own.buffer, width)) {
      gains = true;
    } else if (element_count(own.buffer) != along.extent) {
      return false;
    }
  }
  return gains;
}

void choose_lanes(const Kernel& kernel, const loop::Sweeps& sweeps, const TargetTraits& target,
                  LaunchShape& shape) {
  if (shape.axis == kNone || kernel.has(Code::kScan)) return;
  const Expr extent = kernel.axes[shape.axis].extent;
  int narrowest = 8;
  bool has_atomics = false;
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const Instruction& access = kernel.body[id];
    has_atomics |= access.accumulates;
    if (access.is_access() && sweeps.depends_on(id, shape.axis) && sweeps.is_per_element(id)) {
      narrowest = std::min(narrowest, bytes_of(access.dtype));
    }
  }
  int lanes = std::min(target.vector_bytes / narrowest, kMaxLanes);
  // Each lane of a column has sums of its own.
  const int64_t sums = std::ranges::count(kernel.body, Code::kReduce, &Instruction::code);
  while (lanes > 1 && !kernel.axes[shape.axis].reduced && lanes * sums > kMostSums) lanes /= 2;
  // A small kernel ends soonest when spread over the most threads.
  const int64_t elements = kernel.row_count()->hint * kernel.row_length()->hint;
  const bool is_one_long_row = kernel.axes[shape.axis].reduced && extent->hint > kLargestBlock;
  while (lanes > 1 && elements / lanes < target.processors * 128L && !is_one_long_row) lanes /= 2;
  int packed = lanes;
  while (!sym::is_multiple(extent, packed)) packed /= 2;
  // Atomics are quickest when a warp's addresses are neighbours.
  shape.packed = (packed * 2 >= lanes && !has_atomics) || extent->hint < 32L * lanes;
  shape.lanes = shape.packed ? packed : lanes;
  if (!shape.packed && may_overhang(kernel, shape.axis, lanes))
    shape.packed = shape.overhangs = true;
}

// A load that is strided for the lanes moves only one element, unless the thread takes its
// neighbours too. It takes as many as its registers hold, while threads remain to fill the device.
void take_turns_across(const Kernel& kernel, int across, const TargetTraits& target,
                       LaunchShape& shape) {
  Digit& digit = *std::ranges::find(shape.row_digits, across, &Digit::axis);
  const int64_t threads = count(*kernel.context, shape.row_digits)->hint;
  for (int turns = kMaxLanes; turns > 1 && shape.lanes > 1; turns /= 2) {
    if (threads / turns < target.processors * kLargestBlock) continue;
    if (!sym::is_multiple(digit.extent, turns)) continue;
    const loop::Lanes along(kernel, shape.axis, shape.lanes);
    const loop::Lanes neighbours(kernel, across, turns);
    std::vector<int> loads;
    int bytes = 0;
    for (int id = 0; id < std::ssize(kernel.body); ++id) {
      const Instruction& load = kernel.body[id];
      if (load.code != Code::kLoad || load.mask != kNone || load.expr.uses(sym::Role::kIndirect) ||
          !along.varies(id) || !neighbours.is_aligned(id))
        continue;
      loads.push_back(id);
      bytes += bytes_of(load.dtype) * shape.lanes * turns;
    }
    if (loads.empty() || bytes > kRegisterBytes / 2) continue;
    shape.across = across;
    shape.turns = turns;
    shape.loads_across = std::move(loads);
    digit = {across, digit.extent / turns, turns};
    return;
  }
}

// Two accesses that disagree about the innermost axis can both use whole 32-byte sectors, if a warp
// covers a small tile. Neighbouring warps cover a larger one, so that whole lines are used at once.
void tile_transposition(const Kernel& kernel, const TargetTraits& target, LaunchShape& shape) {
  const int across = loop::transposed_axis(kernel);
  if (across == kNone || !shape.packed) return;
  take_turns_across(kernel, across, target, shape);
  std::vector<Digit> low;
  const auto take_digit = [&](int axis, int64_t most, bool only_if_it_fits) {
    Digit& high = *std::ranges::find(shape.row_digits, axis, &Digit::axis);
    if (only_if_it_fits && high.extent->hint < 8 * most && !sym::is_multiple(high.extent, most))
      return;
    const int64_t size = std::clamp<int64_t>(high.extent->hi, 1, most);
    low.push_back({axis, kernel.context->constant(size), high.weight});
    high = {axis, sym::ceil_div(high.extent, size), high.weight * size};
  };
  take_digit(shape.axis, shape.lanes >= 4 ? 4 : 8, false);
  take_digit(across, 8, false);
  if (shape.turns == 1) take_digit(across, 8, true);
  take_digit(shape.axis, 2, true);
  if (shape.turns > 1) take_digit(across, std::min(16 / shape.turns, 4), true);
  shape.row_digits.insert(shape.row_digits.begin(), low.begin(), low.end());
}

// Threads that would be idle anyway may as well be ready for rows far longer than the example's.
int64_t longest_expected(Expr length) { return std::min(length->hi, length->hint * kGrowth); }

void shape_rows(int64_t rows, Expr units, int64_t units_each, const TargetTraits& target,
                LaunchShape& shape) {
  const int64_t length = units->hint;
  // A thread gets fewer units if the rows alone cannot fill the device.
  int64_t threads = power_of_two(ceil_div(length, units_each), 1, kLargestBlock);
  threads = std::max(threads, power_of_two(ceil_div(length, kUnitsToKeep), 1, 32));
  const int64_t most =
      power_of_two(std::max(length, std::min(longest_expected(units), kBlock)), 1, kLargestBlock);
  while (threads < most && rows * threads < target.processors * 512L) threads *= 2;
  if (threads == kLargestBlock && length <= 4 * threads && rows > target.processors) threads /= 2;
  shape.threads_per_row = static_cast<int>(threads);
  shape.rows_per_block = static_cast<int>(std::max<int64_t>(128 / threads, 1));
}

void shape_columns(int64_t rows, int64_t across, Expr units, int64_t reductions,
                   const TargetTraits& target, LaunchShape& shape) {
  const int64_t length = rows < target.processors * kBlock ? longest_expected(units) : units->hint;
  shape.row_is_fastest = true;
  // Threads with so many sums are few on a multiprocessor, and small blocks of them fit best.
  const bool is_heavy = reductions > 4;
  const bool fills_device =
      rows * (is_heavy ? 2 : reductions) >= target.processors * 1024L || length <= 4;
  if (fills_device && length <= 512) {
    // Smaller blocks fit a multiprocessor better where threads are few, or have many registers.
    shape.rows_per_block = rows < target.processors * 1024L || reductions > 2 ? kBlock / 2 : kBlock;
    return;
  }
  int64_t width = power_of_two(across, 1, 32);
  while (width > 4 && rows / width < target.processors) width /= 2;
  const bool is_short_of_blocks = width <= 8 && rows / width < target.processors;
  const int64_t threads = is_short_of_blocks && shape.lanes <= 2 ? kLargestBlock
                          : is_heavy && shape.lanes > 2          ? kBlock / 2
                                                                 : kBlock;
  shape.rows_per_block = static_cast<int>(width);
  const int64_t wanted = std::max(units->hint, std::min(length, kBlock / width));
  shape.threads_per_row = static_cast<int>(power_of_two(wanted, 32 / width, threads / width));
}

int choose_unrolling(const Kernel& kernel, const loop::Sweeps& sweeps, const LaunchShape& shape) {
  const Expr length = count(*kernel.context, shape.element_digits);
  if (length->lo < 1 || length->hi > int64_t{kMaxUnrolled} * shape.threads_per_row ||
      kernel.has(Code::kScan)) {
    return 0;
  }
  const int turns = static_cast<int>((length->hi - 1) / shape.threads_per_row) + 1;
  // A loose bound would have every row pay for the longest.
  if (length.uses(sym::Role::kSize) && turns > ceil_div(length->hint, shape.threads_per_row))
    return 0;
  int bytes = 0;
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const Instruction& load = kernel.body[id];
    if (load.code != Code::kLoad || !sweeps.is_per_element(id)) continue;
    bytes += shape.packed ? bytes_of(load.dtype) : std::max(bytes_of(load.dtype), 4);
  }
  // Loads that are soon combined need not all be in flight at once.
  if (sweeps.count() > 1 && turns <= kUnitsToKeep)
    bytes = std::min(bytes, 2 * choose_kept_values(kernel, sweeps).bytes);
  const int budget = shape.threads() > 512 ? kRegisterBytes / 2 : kRegisterBytes;
  return turns == 1 || turns * shape.lanes * bytes <= budget ? turns : 0;
}

// A block that keeps its row in registers loads nothing while it reduces and stores. More blocks
// fit a multiprocessor if each has fewer threads, and they fill each other's gaps.
void narrow_while_row_is_kept(const Kernel& kernel, const loop::Sweeps& sweeps,
                              LaunchShape& shape) {
  for (LaunchShape narrower = shape; narrower.threads_per_row > kBlock; shape = narrower) {
    narrower.threads_per_row /= 2;
    if (choose_unrolling(kernel, sweeps, narrower) == 0) return;
  }
}

}  // namespace

bool holds_whole_units(const ir::Node& buffer, int lanes) {
  return sym::is_multiple(span_of(buffer), lanes);
}

Expr units(const Kernel& kernel, const LaunchShape& shape, int axis) {
  const Expr extent = kernel.axes[axis].extent;
  if (axis != shape.axis) return extent;
  return shape.packed && !shape.overhangs ? extent / shape.lanes
                                          : sym::ceil_div(extent, shape.lanes);
}

Expr count(sym::Context& context, const std::vector<Digit>& digits) {
  Expr total = context.constant(1);
  for (const Digit& digit : digits) total = total * digit.extent;
  return total;
}

LaunchShape choose_launch_shape(const Kernel& kernel, const loop::Sweeps& sweeps,
                                const TargetTraits& target, int threads) {
  const int axes = static_cast<int>(kernel.axes.size());
  const int parallel = kernel.parallel_count();
  const bool along_rows =
      kernel.has(Code::kScan) || kernel.parts != 0 || loop::rows_run_along_memory(kernel);
  LaunchShape shape{.axis = (along_rows ? axes : parallel) - 1};
  choose_lanes(kernel, sweeps, target, shape);
  for (int axis = axes - 1; axis >= 0; --axis) {
    (axis < parallel ? shape.row_digits : shape.element_digits)
        .push_back({axis, units(kernel, shape, axis)});
  }
  const int64_t rows = count(*kernel.context, shape.row_digits)->hint;
  if (parallel == axes) {
    tile_transposition(kernel, target, shape);
    shape.rows_per_block = std::max<int>(rows < target.processors * kBlock ? 128 : kBlock, threads);
    return shape;
  }
  const Expr length = count(*kernel.context, shape.element_digits);
  if (kernel.parts != 0) {
    const Carriers carriers(kernel.row_length()->hint);
    shape.threads_per_row = carriers.in_a_row;
    shape.rows_per_block = carriers.in_a_block / carriers.in_a_row;
    shape.unrolled = static_cast<int>(ceil_div(length->hint, carriers.in_a_row));
    shape.starts_early = false;
    return shape;
  }
  if (along_rows) {
    const bool streams = sweeps.count() == 1 && !kernel.stores_elements();
    shape_rows(rows, length, streams ? kUnitsToStream : kUnitsToKeep, target, shape);
    if (!streams && rows * kBlock >= target.processors * kLargestBlock)
      narrow_while_row_is_kept(kernel, sweeps, shape);
  } else {
    shape_columns(rows, ceil_div(loop::neighbouring_rows(kernel), shape.lanes), length,
                  std::ranges::count(kernel.body, Code::kReduce, &Instruction::code), target,
                  shape);
  }
  if (const int factor = threads / shape.threads(); factor > 1)
    (shape.row_is_fastest && shape.threads_per_row > 1 ? shape.threads_per_row
                                                       : shape.rows_per_block) *= factor;
  shape.unrolled = choose_unrolling(kernel, sweeps, shape);
  // Loads overtake an earlier turn's stores only if pointers are restricted: see cuda::finish.
  shape.starts_early = shape.unrolled == 1 || !kernel.stores_elements();
  return shape;
}

}  // namespace kiln::cuda
