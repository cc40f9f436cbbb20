#include "targets/cuda/cases.h"

#include <algorithm>

#include "base/integers.h"
#include "targets/cuda/launch_shape.h"
#include "targets/cuda/rows.h"
#include "targets/cuda/tuning.h"

namespace kiln::cuda {
namespace {

using loop::Instruction;
using loop::Kernel;
using loop::Source;

// The most lanes that a thread has.
constexpr int64_t kUnit = 8;

Exprs sizes_in_addresses(const Kernel& kernel) {
  Exprs sizes;
  const auto note = [&](Expr e) {
    const bool is_size = e->kind == sym::Kind::kVar && e->role == sym::Role::kSize;
    if (is_size && e->lo > 0 && e->hi >= kUnit && std::ranges::count(sizes, e) == 0)
      sizes.push_back(e);
  };
  for (const loop::Axis& axis : kernel.axes) sym::visit(axis.extent, note);
  for (const Instruction& own : kernel.body) {
    if (own.is_access()) sym::visit(own.expr, note);
  }
  return sizes;
}

// A replacement must have the size's value, in a form that shows more of it.
Kernel with_sizes(Kernel kernel, const std::function<Expr(Expr)>& replacement) {
  for (loop::Axis& axis : kernel.axes) axis.extent = substitute(axis.extent, replacement);
  for (Instruction& own : kernel.body) {
    if (own.expr) own.expr = substitute(own.expr, replacement);
  }
  return kernel;
}

Kernel assuming_aligned(const Kernel& kernel, const Exprs& sizes) {
  return with_sizes(kernel, [&](Expr size) {
    if (std::ranges::count(sizes, size) == 0) return Expr();
    return sym::max(size / kUnit, kernel.context->constant(1)) * kUnit;
  });
}

// How many elements the packed accesses move, of those that each thread makes.
int packed_elements(const Kernel& kernel, const TargetTraits& target) {
  const LaunchShape shape = choose_launch_shape(kernel, loop::Sweeps(kernel), target);
  if (!shape.packed || shape.lanes == 1) return 0;
  const loop::Lanes lanes(kernel, shape.axis, shape.lanes);
  int elements = shape.turns * static_cast<int>(shape.loads_across.size());
  for (int id = 0; id < std::ssize(kernel.body); ++id)
    elements += lanes.is_aligned(id) ? shape.lanes : 0;
  return elements;
}

// As few as give the whole gain, so that the most calls qualify.
Exprs sizes_worth_aligning(const Kernel& kernel, const TargetTraits& target) {
  Exprs sizes = sizes_in_addresses(kernel);
  if (sizes.empty()) return sizes;
  const int most = packed_elements(assuming_aligned(kernel, sizes), target);
  if (most <= packed_elements(kernel, target)) return {};
  for (size_t k = 0; k < sizes.size();) {
    Exprs fewer = sizes;
    fewer.erase(fewer.begin() + static_cast<ptrdiff_t>(k));
    if (packed_elements(assuming_aligned(kernel, fewer), target) >= most) {
      sizes = std::move(fewer);
    } else {
      ++k;
    }
  }
  return sizes;
}

struct Case {
  Kernel kernel;
  Expr misfit;  // zero in the calls that it can serve, and positive in the others
};

Case aligned_case(const Kernel& kernel, const Exprs& sizes) {
  Expr remainders = kernel.context->constant(0);
  for (const Expr size : sizes) remainders = remainders + size % kUnit;
  return {assuming_aligned(kernel, sizes), remainders};
}

// For the lengths that take about as many turns as the example's.
std::optional<Case> kept_case(const Kernel& kernel, const Exprs& aligned,
                              const TargetTraits& target) {
  const Expr length = kernel.row_length();
  if (length->kind != sym::Kind::kVar || is_light(kernel)) return std::nullopt;
  const bool is_aligned = std::ranges::all_of(aligned, [](Expr e) { return e->hint % kUnit == 0; });
  Case own = aligned_case(kernel, is_aligned ? aligned : Exprs());
  const loop::Sweeps sweeps(kernel);
  const LaunchShape shape = choose_launch_shape(own.kernel, sweeps, target);
  if (sweeps.count() == 1 || shape.row_is_fastest || shape.unrolled != 0) return std::nullopt;
  const int64_t longest = round_up(length->hint, int64_t{shape.threads_per_row} * shape.lanes);
  const Expr zero = length * 0;
  own.kernel = with_sizes(std::move(own.kernel), [&](Expr size) {
    return size == length ? sym::min(length, zero + longest) : Expr();
  });
  if (choose_launch_shape(own.kernel, sweeps, target).unrolled == 0) return std::nullopt;
  own.misfit = own.misfit + sym::max(sym::max(length - longest, -length + longest / 2), zero);
  return own;
}

// The last serves every call.
std::vector<Case> find_cases(const Kernel& kernel, const TargetTraits& target) {
  std::vector<Case> cases;
  if (kernel.parts == 0) {
    const Exprs aligned = sizes_worth_aligning(kernel, target);
    if (auto kept = kept_case(kernel, aligned, target)) cases.push_back(std::move(*kept));
    if (!aligned.empty()) cases.push_back(aligned_case(kernel, aligned));
  }
  cases.push_back({kernel, kernel.context->constant(0)});
  return cases;
}

// All bodies number the buffers alike, but each has its own order of sizes.
void write_case(loop::SourceWriter& out, const Source& body) {
  for (size_t k = 0; k < body.sizes.size(); ++k)
    out.line("const i64 size", k, " = ", out.index(body.sizes[k]), ';');
  out.block("", [&] {
    for (size_t k = 0; k < body.sizes.size(); ++k) out.line("const i64 s", k, " = size", k, ';');
    out.lines(body.definition);
  });
}

}  // namespace

Source write_cases(const Kernel& kernel, const TargetTraits& target) {
  const std::vector<Case> cases = find_cases(kernel, target);
  if (cases.size() == 1) return write_rows(kernel, target);
  int threads = 0;
  for (const Case& own : cases) {
    threads = std::max(threads,
                       choose_launch_shape(own.kernel, loop::Sweeps(own.kernel), target).threads());
  }
  loop::SourceWriter out(kernel);
  const Expr one = kernel.context->constant(1);
  Expr blocks = one * 0;
  Expr is_left = one;  // by the cases so far
  bool waits = true;
  for (const Case& own : cases) {
    const Source body = write_rows(own.kernel, target, threads);
    const std::string test = own.misfit.is(0) ? "" : cat("if (", out.index(own.misfit), " == 0)");
    out.block(cat(&own == &cases.front() ? "" : "else ", test), [&] { write_case(out, body); });
    const Expr misfits = sym::min(own.misfit, one);
    blocks = sym::max(blocks, sym::min(is_left, one - misfits) * body.work);
    is_left = sym::min(is_left, misfits);
    waits &= body.waits;
  }
  Source source = out.take_body();
  source.width = threads;
  source.work = blocks;
  source.waits = waits;
  return source;
}

}  // namespace kiln::cuda
