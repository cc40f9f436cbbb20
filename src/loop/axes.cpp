#include "loop/axes.h"

#include <algorithm>
#include <cmath>

namespace kiln::loop {
namespace {

using sym::Role;

// A scattered store costs more than a scattered load.
constexpr double kStoreWeight = 4;
constexpr int64_t kMostLanes = 8;

// The distinct expressions that depend on the axes.
Exprs indices_of(const Kernel& kernel) {
  Exprs found;
  for (const Instruction& instruction : kernel.body) {
    if (instruction.expr && instruction.expr.uses(Role::kAxis) &&
        std::ranges::find(found, instruction.expr) == found.end()) {
      found.push_back(instruction.expr);
    }
  }
  return found;
}

Exprs variables_of(const Kernel& kernel) {
  Exprs variables;
  for (const Axis& axis : kernel.axes) variables.push_back(axis.variable);
  return variables;
}

void number_axes(sym::Context& context, std::vector<Axis>& axes) {
  for (int k = 0; k < std::ssize(axes); ++k) {
    axes[k].variable = context.index(Role::kAxis, k, axes[k].extent);
  }
}

void replace_axes(Kernel& kernel, std::vector<Axis> axes, const Exprs& old_in_new) {
  for (Instruction& instruction : kernel.body) {
    if (instruction.expr) instruction.expr = substitute(instruction.expr, Role::kAxis, old_in_new);
  }
  kernel.axes = std::move(axes);
}

bool split_one_axis(Kernel& kernel) {
  Exprs divisions;
  for (const Instruction& own : kernel.body) {
    if (!own.expr || !own.expr.uses(Role::kAxis)) continue;
    sym::visit(own.expr, [&](Expr e) {
      const bool divides = e->kind == sym::Kind::kFloorDiv || e->kind == sym::Kind::kMod;
      if (!divides || !e.uses(Role::kAxis) || e->operand(1).uses_indices()) return;
      // A short axis would leave few lanes, for the sake of a mere number such as dropout's.
      if (own.code == Code::kIndex && e->operand(1)->hi <= kMostLanes) return;
      if (std::ranges::count(divisions, e) == 0) divisions.push_back(e);
    });
  }
  for (const Expr division : divisions) {
    for (int k = 0; k < std::ssize(kernel.axes); ++k) {
      const Axis& axis = kernel.axes[k];
      const Expr stride = stride_along(division->operand(0), axis.variable);
      const auto inner = stride ? sym::exact_div(division->operand(1), stride) : std::nullopt;
      if (!inner || (*inner)->hint < 2) continue;
      const auto outer = sym::exact_div(axis.extent, *inner);
      if (!outer || outer->is(1)) continue;
      split_axis(kernel, k, *outer, *inner);
      return true;
    }
  }
  return false;
}

// How far the address moves for a step of each axis, on the example input.
std::vector<int64_t> distances(const Kernel& kernel, Expr address) {
  const auto at = [&](int stepped) {
    return sym::evaluate(address, [&](Expr variable) -> int64_t {
      if (variable->role == Role::kSize) return variable->hint;
      return variable->role == Role::kAxis && variable->value == stepped ? 1 : 0;
    });
  };
  std::vector<int64_t> result;
  result.reserve(kernel.axes.size());
  const int64_t origin = at(kNone);
  for (int k = 0; k < std::ssize(kernel.axes); ++k) result.push_back(std::abs(at(k) - origin));
  return result;
}

struct Traffic {
  const Instruction* access;
  std::vector<int64_t> distances;
  double bytes;
};

std::vector<Traffic> traffic_of(const Kernel& kernel) {
  std::vector<Traffic> all;
  for (const Instruction& instruction : kernel.body) {
    if (!instruction.is_access()) continue;
    Traffic traffic{
        &instruction, distances(kernel, instruction.expr),
        bytes_of(instruction.dtype) * (instruction.code == Code::kStore ? kStoreWeight : 1)};
    for (const Axis& axis : kernel.axes) {
      if (instruction.expr.uses(axis.variable)) {
        traffic.bytes *= static_cast<double>(axis.extent->hint);
      }
    }
    all.push_back(std::move(traffic));
  }
  return all;
}

// Positive if the accesses would rather have axis `a` outside axis `b`.
double vote(const std::vector<Traffic>& all, int a, int b) {
  double total = 0;
  for (const auto& [access, distance, bytes] : all) {
    if (distance[a] == 0 || distance[b] == 0 || distance[a] == distance[b]) continue;
    total += distance[a] > distance[b] ? bytes : -bytes;
  }
  return total;
}

void order_axes(Kernel& kernel, const TargetTraits& target) {
  std::vector<Traffic> traffic = traffic_of(kernel);
  for (Traffic& each : traffic) {
    if (each.access->per_row) each.bytes *= target.row_store_weight;
  }
  // Without a reduction, reduced axes stand for an order that must be kept. A product's lowering
  // has chosen theirs.
  const bool reduces = kernel.has(Code::kReduce) && !kernel.is_product();
  std::vector<int> order;
  for (int k = 0; k < std::ssize(kernel.axes); ++k) {
    const bool reduced = kernel.axes[k].reduced;
    size_t place = order.size();
    for (size_t other = order.size(); other-- > 0;) {
      const bool other_reduced = kernel.axes[order[other]].reduced;
      if (reduced && !(other_reduced && reduces)) break;
      const double outside = other_reduced != reduced ? 1 : vote(traffic, k, order[other]);
      if (outside < 0) break;
      if (outside > 0) place = other;
    }
    order.insert(order.begin() + static_cast<ptrdiff_t>(place), k);
  }
  if (!std::ranges::is_sorted(order)) reorder_axes(kernel, order);
}

void merge_with_next(Kernel& kernel, int which) {
  const Axis outer = kernel.axes[which];
  const Axis inner = kernel.axes[which + 1];
  if (outer.reduced != inner.reduced) return;
  Exprs old_in_new = variables_of(kernel);
  old_in_new[which] = kernel.context->constant(0);
  old_in_new[which + 1] = outer.variable * inner.extent + inner.variable;
  for (const Expr index : indices_of(kernel)) {
    if (substitute(index, Role::kAxis, old_in_new) != index) return;
  }
  std::vector<Axis> axes = kernel.axes;
  axes[which + 1].extent = outer.extent * inner.extent;
  axes.erase(axes.begin() + which);
  number_axes(*kernel.context, axes);
  for (size_t k = which; k < axes.size(); ++k) old_in_new[k + 1] = axes[k].variable;
  replace_axes(kernel, std::move(axes), old_in_new);
}

}  // namespace

void split_axis(Kernel& kernel, int which, Expr outer, Expr inner) {
  std::vector<Axis> axes = kernel.axes;
  axes[which].extent = inner;
  axes.insert(axes.begin() + which, {Expr(), outer, axes[which].reduced});
  number_axes(*kernel.context, axes);
  Exprs old_in_new;
  for (int k = 0; k < std::ssize(kernel.axes); ++k) {
    old_in_new.push_back(axes[k < which ? k : k + 1].variable);
  }
  old_in_new[which] = axes[which].variable * inner + old_in_new[which];
  replace_axes(kernel, std::move(axes), old_in_new);
}

void reorder_axes(Kernel& kernel, const std::vector<int>& order) {
  std::vector<Axis> axes;
  axes.reserve(order.size());
  for (const int k : order) axes.push_back(kernel.axes[k]);
  number_axes(*kernel.context, axes);
  Exprs old_in_new(order.size());
  for (size_t k = 0; k < order.size(); ++k) old_in_new[order[k]] = axes[k].variable;
  replace_axes(kernel, std::move(axes), old_in_new);
}

Expr stride_along(Expr e, Expr variable) {
  if (!e.uses(variable)) return e.context().constant(0);
  const auto stride =
      sym::exact_div(e - substitute(e, variable, e.context().constant(0)), variable);
  return stride && !stride->uses_indices() ? *stride : Expr();
}

void normalize_axes(Kernel& kernel, const TargetTraits& target) {
  constexpr size_t kMaxAxes = 24;
  while (kernel.axes.size() < kMaxAxes && split_one_axis(kernel)) {
  }
  if (kernel.axes.size() > 1) order_axes(kernel, target);
  for (int k = static_cast<int>(kernel.axes.size()) - 2; k >= 0; --k) merge_with_next(kernel, k);
}

bool rows_run_along_memory(const Kernel& kernel) {
  const int parallel = kernel.parallel_count();
  const int last = static_cast<int>(kernel.axes.size()) - 1;
  if (parallel > last) return false;
  if (parallel == 0) return true;
  double along = 0;
  for (const auto& [access, distance, bytes] : traffic_of(kernel)) {
    // Each row gathers its own elements, though their addresses do not name the row.
    const bool gathers = kernel.has(Code::kReduce) && access->expr.uses(Role::kIndirect) &&
                         !access->expr.uses(kernel.axes[parallel - 1].variable);
    if (distance[last] == 1)
      along += bytes * static_cast<double>(gathers ? kernel.axes[parallel - 1].extent->hint : 1);
    // A scatter's indices come from along its ordered axis, though its addresses do not name that.
    const bool repeats = !kernel.has(Code::kReduce) && access->expr.uses(Role::kIndirect) &&
                         !access->expr.uses(kernel.axes[last].variable);
    if (distance[parallel - 1] == 1)
      along -= bytes * static_cast<double>(repeats ? kernel.axes[last].extent->hint : 1);
  }
  return along >= 0;
}

int64_t neighbouring_rows(const Kernel& kernel) {
  const std::vector<Traffic> all = traffic_of(kernel);
  const auto largest = std::ranges::max_element(all, {}, &Traffic::bytes);
  const int last = kernel.parallel_count() - 1;
  int64_t rows = kernel.axes[last].extent->hint;
  if (largest == all.end()) return rows;
  for (int axis = last - 1; axis >= 0 && largest->distances[axis] == rows; --axis)
    rows *= kernel.axes[axis].extent->hint;
  return rows;
}

int64_t interleaved_run(const Kernel& kernel) {
  constexpr int64_t kLongestRun = 32;
  constexpr int64_t kFewestRuns = 128;
  const int parallel = kernel.parallel_count();
  const int64_t run = kernel.axes.empty() ? 0 : kernel.axes.back().extent.constant().value_or(0);
  if (parallel == 0 || run < 2 || run > kLongestRun || kernel.is_product() ||
      kernel.row_length()->hint < kFewestRuns * run)
    return 1;
  double interleaved = 0;
  for (const auto& [access, distance, bytes] : traffic_of(kernel)) {
    if (distance.back() == 1) interleaved += distance[parallel - 1] == run ? bytes : -bytes;
  }
  return interleaved > 0 ? run : 1;
}

int transposed_axis(const Kernel& kernel) {
  const int inner = kernel.parallel_count() - 1;
  int best = kNone;
  double most = 0;
  for (const auto& [access, distance, bytes] : traffic_of(kernel)) {
    for (int k = 0; k < inner; ++k) {
      if (distance[k] == 1 && distance[inner] > 1 && bytes > most) {
        best = k;
        most = bytes;
      }
    }
  }
  return best;
}

}  // namespace kiln::loop
