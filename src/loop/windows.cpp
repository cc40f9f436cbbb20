#include "loop/windows.h"

#include <algorithm>

#include "loop/axes.h"
#include "loop/sweeps.h"

namespace kiln::loop {
namespace {

using ir::Op;

// Beyond these, a thread runs out of registers.
constexpr int64_t kNeighbours = 4;
constexpr size_t kLongestSweep = 40;

int fold_row(const Kernel& kernel, const Instruction& reduction, Exprs axes, Builder& out) {
  const Instruction& term = kernel.body[reduction.arguments[0]];
  const bool adds_products = reduction.reducer == ir::Reducer::kSum && is_float(term.dtype) &&
                             term.code == Code::kApply && term.op == Op::kMul;
  int total = kNone;
  for (int64_t tap = 0; tap < kernel.axes.back().extent->hint; ++tap) {
    axes.back() = kernel.context->constant(tap);
    Transplant at_tap(kernel, out, axes);
    if (total == kNone) {
      total = at_tap.copy(reduction.arguments[0]);
    } else if (adds_products) {
      const int left = at_tap.copy(term.arguments[0]);
      total = out.apply(Op::kFma, term.dtype, left, at_tap.copy(term.arguments[1]), total);
    } else {
      total = out.apply(traits(reduction.reducer).combine, term.dtype, total,
                        at_tap.copy(reduction.arguments[0]));
    }
  }
  return total;
}

}  // namespace

// The last two parallel axes are the window's place and the channel. The last of all is the tap.
bool has_windows(const Kernel& kernel) {
  const int parallel = kernel.parallel_count();
  if (parallel < 2 || std::ranges::count(kernel.body, Code::kReduce, &Instruction::code) != 1 ||
      kernel.has(Code::kScan) || kernel.is_product() ||
      kernel.axes.back().extent.constant().value_or(kWidestWindow + 1) > kWidestWindow)
    return false;
  const auto forbids = [](const Instruction& own) {
    return own.is_check() || keeps_state(own.reducer) || (own.code == Code::kStore && !own.per_row);
  };
  const auto slides = [&](const Instruction& load) {
    if (load.code != Code::kLoad) return false;
    const auto stride = [&](const Axis& axis) {
      const Expr step = stride_along(load.expr, axis.variable);
      return step ? std::abs(step->hint) : 0;
    };
    const int64_t tap = stride(kernel.axes.back());
    const int64_t window = stride(kernel.axes[parallel - 2]);
    return stride(kernel.axes[parallel - 1]) == 1 && window != 0 && tap > 1 &&
           window < tap * kernel.axes.back().extent->hint;
  };
  const Sweeps sweeps(kernel);
  return !kernel.row_length().uses(kernel.axes[parallel - 2].variable) &&
         std::ranges::none_of(kernel.body, forbids) && std::ranges::any_of(kernel.body, slides) &&
         sweeps.needed(sweeps.goals(0), [](int) { return false; }).size() <= kLongestSweep;
}

Kernel unroll_windows(const Kernel& kernel) {
  const int sliding = kernel.parallel_count() - 2;
  const Expr extent = kernel.axes[sliding].extent;
  const bool may_overlap = !Sweeps(kernel).works_in_place();
  int64_t neighbours = std::clamp<int64_t>(extent->lo, 1, kNeighbours);
  while (!may_overlap && !sym::is_multiple(extent, neighbours)) --neighbours;

  Kernel result{.context = kernel.context, .device = kernel.device, .axes = kernel.axes};
  result.axes.pop_back();
  const Expr groups = sym::ceil_div(extent, neighbours);
  result.axes[sliding] = {kernel.context->index(sym::Role::kAxis, sliding, groups), groups};
  const bool has_more_rows = result.axes.back().reduced;
  Exprs axes;
  for (const Axis& axis : result.axes) axes.push_back(axis.variable);
  axes.push_back(kernel.context->constant(0));
  // The last group steps back to fit, and so stores some results a second time.
  const Expr first = sym::is_multiple(extent, neighbours)
                         ? axes[sliding] * neighbours
                         : min(axes[sliding] * neighbours, extent - neighbours);
  Builder out(result);
  for (int64_t neighbour = 0; neighbour < neighbours; ++neighbour) {
    axes[sliding] = first + neighbour;
    Transplant(kernel, out, axes, [&](Transplant&, const Instruction& own) {
      if (own.code != Code::kReduce) return kNone;
      const int row = fold_row(kernel, own, axes, out);
      return has_more_rows ? out.reduce(own.reducer, row) : row;
    }).copy_effects();
  }
  for (Instruction& own : result.body) own.per_row &= has_more_rows;
  return result;
}

}  // namespace kiln::loop
