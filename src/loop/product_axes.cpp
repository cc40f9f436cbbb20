#include "loop/product_axes.h"

#include <algorithm>

namespace kiln::loop {

ProductAxes::ProductAxes(const Kernel& kernel, const Sweeps& sweeps)
    : sum(static_cast<int>(std::ranges::find(kernel.body, Code::kReduce, &Instruction::code) -
                           kernel.body.begin())) {
  const std::array<int, 3>& factors = kernel.body[sum].arguments;
  for (int axis = 0; axis < std::ssize(kernel.axes); ++axis) {
    const bool is_left = sweeps.depends_on(factors[0], axis);
    const bool is_batch = is_left == sweeps.depends_on(factors[1], axis);
    (kernel.axes[axis].reduced ? depth : (is_batch ? batch : rows[is_left ? 0 : 1]))
        .push_back(axis);
  }
}

Expr extent_of(const Kernel& kernel, const Axes& axes) {
  Expr total = kernel.context->constant(1);
  for (const int axis : axes) total = total * kernel.axes[axis].extent;
  return total;
}

}  // namespace kiln::loop
