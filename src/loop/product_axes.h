// What each axis of a product counts. One that only one factor depends on counts among that
// factor's rows, a reduced one is depth, and the others are batches.
#pragma once

#include "loop/sweeps.h"

namespace kiln::loop {

// Counted together, outermost first.
using Axes = std::vector<int>;

struct ProductAxes {
  ProductAxes(const Kernel& kernel, const Sweeps& sweeps);

  int sum;  // the instruction, whose arguments are the factors
  Axes batch;
  Axes depth;
  std::array<Axes, 2> rows;
};

Expr extent_of(const Kernel& kernel, const Axes& axes);

}  // namespace kiln::loop
