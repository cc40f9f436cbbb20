// How a kernel's loops map onto threads.
#pragma once

#include "ir/target_traits.h"
#include "loop/sweeps.h"

namespace kiln::cuda {

// One digit of a thread's position: it adds weight * digit to an axis, counted in units.
struct Digit {
  int axis;
  Expr extent;
  int64_t weight = 1;
};

struct LaunchShape {
  // Each thread takes `lanes` elements of this axis at a time, which make a unit.
  int axis = loop::kNone;
  int lanes = 1;
  // Packed lanes are neighbours, and move as one access where alignment allows. Otherwise they
  // lie a whole axis of units apart, which suits any size and still keeps loads in flight.
  bool packed = true;
  // The last packed unit of a reduced axis then reaches into the padding after its row.
  bool overhangs = false;

  // In a transposition, each thread takes a unit at `turns` neighbouring places of this axis. The
  // loads that run along it fetch all of those at once.
  int across = loop::kNone;
  int turns = 1;
  std::vector<int> loads_across;

  std::vector<Digit> row_digits;      // over the parallel axes, fastest first
  std::vector<Digit> element_digits;  // over the reduced axes

  int rows_per_block = 1;
  int threads_per_row = 1;
  bool row_is_fastest = false;  // neighbouring threads take neighbouring rows
  // If not zero, each thread takes this many units of its row, and keeps them in registers.
  int unrolled = 0;
  // Before the kernel ahead of it has ended, for which it then waits.
  bool starts_early = true;

  int threads() const { return rows_per_block * threads_per_row; }
};

// Whether a unit that overhangs its row still ends inside the buffer.
bool holds_whole_units(const ir::Node& buffer, int lanes);

Expr units(const loop::Kernel& kernel, const LaunchShape& shape, int axis);
Expr count(sym::Context& context, const std::vector<Digit>& digits);

// Blocks that would be smaller are widened to `threads`.
LaunchShape choose_launch_shape(const loop::Kernel& kernel, const loop::Sweeps& sweeps,
                                const TargetTraits& target, int threads = 0);

}  // namespace kiln::cuda
