#include "loop/sweeps.h"

#include <algorithm>

#include "base/error.h"
#include "loop/axes.h"

namespace kiln::loop {

Sweeps::Sweeps(const Kernel& kernel) : kernel_(kernel) {
  KILN_CHECK(kernel.axes.size() < 64, "a kernel has ", kernel.axes.size(), " axes");
  const int parallel = kernel.parallel_count();
  const uint64_t all_axes = (uint64_t{1} << kernel.axes.size()) - 1;
  const uint64_t parallel_axes = (uint64_t{1} << parallel) - 1;
  std::vector<int> levels;
  int last = 0;
  for (const Instruction& instruction : kernel.body) {
    uint64_t axes = 0;
    int level = 0;
    for (const int other : dependencies_.emplace_back(dependencies(instruction))) {
      axes |= axes_[other];
      level = std::max(level, levels[other] + (kernel.body[other].code == Code::kReduce ? 1 : 0));
    }
    for (size_t k = 0; k < kernel.axes.size() && instruction.expr; ++k) {
      if (instruction.expr.uses(kernel.axes[k].variable)) axes |= uint64_t{1} << k;
    }
    if (instruction.code == Code::kScan || instruction.code == Code::kStore) axes = all_axes;
    if (instruction.code == Code::kReduce || instruction.per_row) axes = parallel_axes;
    axes_.push_back(axes);
    levels.push_back(level);
    per_element_.push_back(axes > parallel_axes || all_axes == parallel_axes);
    if (instruction.code == Code::kReduce || per_element_.back()) last = std::max(last, level);
    works_in_place_ |= instruction.overwrites();
  }
  goals_.resize(last + 1);
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const Instruction& instruction = kernel.body[id];
    if (instruction.code == Code::kReduce) goals_[levels[id]].push_back(id);
    if (instruction.code != Code::kStore && !instruction.is_check()) continue;
    // Later sweeps may read the old value again.
    (per_element_[id] ? goals_[instruction.overwrites() ? last : levels[id]] : row_goals_)
        .push_back(id);
  }
}

std::vector<int> Sweeps::needed(const std::vector<int>& goals,
                                const std::function<bool(int)>& is_done) const {
  std::vector<bool> wanted(kernel_.body.size());
  for (const int id : goals) wanted[id] = !is_done(id);
  std::vector<int> order;
  for (int id = static_cast<int>(wanted.size()) - 1; id >= 0; --id) {
    if (!wanted[id]) continue;
    order.push_back(id);
    for (const int other : dependencies_[id]) {
      if (kernel_.body[other].code != Code::kReduce && !is_done(other)) wanted[other] = true;
    }
  }
  std::ranges::reverse(order);
  std::ranges::stable_partition(order,
                                [&](int id) { return kernel_.body[id].code != Code::kStore; });
  return order;
}

Lanes::Lanes(const Kernel& kernel, int axis, int width)
    : varies_(kernel.body.size()), aligned_(kernel.body.size()), steps_(kernel.body.size()) {
  if (width == 1) return;
  sym::Context& context = *kernel.context;
  const Axis& along = kernel.axes[axis];
  const Expr lane = context.index(sym::Role::kLane, 0, context.constant(width));
  const Expr vector = context.index(sym::Role::kLane, 1, sym::ceil_div(along.extent, width));
  for (size_t id = 0; id < kernel.body.size(); ++id) {
    const Instruction& instruction = kernel.body[id];
    bool varies = false;
    bool is_gathered = false;
    for (const int other : dependencies(instruction)) {
      varies |= varies_[other];
      is_gathered |= varies_[other] && kernel.body[other].code == Code::kBind;
    }
    if (instruction.expr) {
      const Expr e = substitute(instruction.expr, along.variable, vector * width + lane);
      // A boundary that falls between vectors gives all lanes the same answer.
      varies |= (instruction.code == Code::kCondition ? e / width : e).uses(lane);
      if (!is_gathered) steps_[id] = stride_along(e, lane);
      aligned_[id] = instruction.is_access() && is_contiguous(static_cast<int>(id)) &&
                     !instruction.buffer->unaligned && sym::is_multiple(e - lane, width);
    }
    if (instruction.code == Code::kReduce || instruction.per_row) {
      varies = !along.reduced;
    } else if (instruction.code == Code::kScan || instruction.code == Code::kStore) {
      varies = true;
    }
    varies_[id] = varies;
  }
}

}  // namespace kiln::loop
