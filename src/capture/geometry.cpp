#include "capture/geometry.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "sym/terms.h"

namespace kiln::capture {
namespace {

// Dimensions of a base that count as one, and a window's index along them, which is linear.
struct Run {
  std::vector<int> dims;
  Expr size;
  Expr stride;
  Expr start;
  Exprs steps;  // for each dimension of the window
  Expr last;
};

std::vector<Run> runs_of(const Geometry& base, bool merges) {
  std::vector<Run> runs;
  for (const int dim : base.spread_dims()) {
    const Expr size = base.sizes[dim];
    const Expr stride = base.strides[dim];
    if (stride.is(0)) break;
    if (!merges || runs.empty() || runs.back().stride != size * stride)
      runs.push_back({{}, base.context().constant(1)});
    runs.back().dims.push_back(dim);
    runs.back().size = runs.back().size * size;
    runs.back().stride = stride;
  }
  return runs;
}

// Takes out of `distance` the multiple of `stride` that the recorded call has in it. Null if that
// is no polynomial. The digits after this one may have borrowed from an offset's.
Expr take_digit(Expr& distance, Expr stride, bool is_offset) {
  const int64_t wanted = distance->hint / stride->hint;
  if (wanted == 0) return stride.context().constant(0);
  Expr digit = sym::take_multiples(distance, stride).quotient;
  if (is_offset && digit->hint == wanted + 1) digit = digit - 1;
  if (digit->hint != wanted) return {};
  distance = distance - digit * stride;
  return digit;
}

// Writes the window's offset and strides in the digits of the runs. No digit may carry.
std::optional<std::vector<Run>> factor(const Geometry& base, const Geometry& window, bool merges) {
  std::vector<Run> runs = runs_of(base, merges);
  Expr offset = window.offset - base.offset;
  if (offset->hint < 0 || base.is_empty()) return std::nullopt;
  Exprs strides = window.strides;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (window.sizes[dim].is(1)) strides[dim] = base.context().constant(0);
  }
  for (Run& run : runs) {
    // Whatever is left belongs to the last run, even if it happens to be nothing in this call.
    const auto digit = [&](Expr& distance, bool is_offset) {
      return run.stride.is(1) ? std::exchange(distance, base.context().constant(0))
                              : take_digit(distance, run.stride, is_offset);
    };
    const auto whole = sym::exact_div(offset, run.stride);
    const bool is_whole = whole && offset->hint == 0;
    run.last = run.start = is_whole ? *whole : digit(offset, true);
    if (!run.start) return std::nullopt;
    if (is_whole) offset = base.context().constant(0);
    for (size_t dim = 0; dim < strides.size(); ++dim) {
      const Expr step = run.steps.emplace_back(digit(strides[dim], false));
      if (!step) return std::nullopt;
      if (!step.is(0)) run.last = run.last + step * (window.sizes[dim] - 1);
    }
    if (run.last->hint >= run.size->hint) return std::nullopt;
  }
  if (!offset.is(0) || !std::ranges::all_of(strides, [](Expr rest) { return rest.is(0); }))
    return std::nullopt;
  return runs;
}

std::optional<std::vector<Run>> factor(const Geometry& base, const Geometry& window) {
  auto runs = factor(base, window, false);
  return runs ? runs : factor(base, window, true);
}

Expr value_of(Expr e) { return e.constant() ? e : e.context().constant(e->hint); }

}  // namespace

bool Geometry::is_constant() const {
  const auto is_constant = [](Expr e) { return e.constant().has_value(); };
  return is_constant(offset) && std::ranges::all_of(sizes, is_constant) &&
         std::ranges::all_of(strides, is_constant);
}

bool Geometry::is_empty() const {
  return std::ranges::any_of(sizes, [](Expr size) { return size->hint == 0; });
}

Expr Geometry::end() const {
  return is_empty() ? offset : offset + span_of(offset.context(), sizes, strides);
}

std::vector<int> Geometry::spread_dims() const {
  std::vector<int> dims;
  for (int dim = 0; dim < rank(); ++dim) {
    if (sizes[dim]->hint > 1) dims.push_back(dim);
  }
  std::ranges::stable_sort(dims, std::greater(), [&](int dim) { return strides[dim]->hint; });
  return dims;
}

bool Geometry::may_overlap_itself() const {
  if (is_empty()) return false;
  int64_t last = 0;
  const std::vector<int> dims = spread_dims();
  for (const int dim : dims | std::views::reverse) {
    if (strides[dim]->hint <= last) return true;
    last += (sizes[dim]->hint - 1) * strides[dim]->hint;
  }
  return false;
}

Geometry Geometry::packed() const {
  Geometry result{{sizes, strides, context().constant(0)}};
  Expr stride = context().constant(1);
  const std::vector<int> dims = spread_dims();
  for (const int dim : dims | std::views::reverse) {
    result.strides[dim] = stride;
    stride = stride * sizes[dim];
  }
  return result;
}

Geometry Geometry::map(const std::function<Expr(Expr)>& replacement) const {
  Geometry result{{sizes, strides, replacement(offset)}};
  for (Expr& size : result.sizes) size = replacement(size);
  for (Expr& stride : result.strides) stride = replacement(stride);
  return result;
}

Geometry Geometry::example() const { return map(value_of); }

Geometry with_sizes(const Geometry& example, Shape sizes,
                    const std::function<Expr(int dim, Expr least)>& other_stride) {
  Geometry result{{std::move(sizes), example.strides, example.offset}};
  Exprs extents{example.context().constant(1)};
  const std::vector<int> dims = example.spread_dims();
  for (const int dim : dims | std::views::reverse) {
    Expr& stride = result.strides[dim];
    if (stride.is(0)) continue;
    stride =
        stride->hint == extents.back()->hint ? extents.back() : other_stride(dim, extents.back());
    extents.push_back(stride * result.sizes[dim]);
  }
  for (int dim = 0; dim < example.rank(); ++dim) {
    if (example.sizes[dim]->hint > 1) continue;
    const auto found =
        std::ranges::find(extents, example.strides[dim]->hint, [](Expr e) { return e->hint; });
    result.strides[dim] = found != extents.end() ? *found : other_stride(dim, {});
  }
  return result;
}

bool contains(const Geometry& base, const Geometry& window) {
  if (window.is_empty() || window == base) return true;
  return (base.is_constant() && window.is_constant() ? factor(base, window)
                                                     : factor(base.example(), window.example()))
      .has_value();
}

Exprs locate(const Geometry& base, const Geometry& window,
             const std::function<void(const Condition&)>& assume) {
  sym::Context& context = base.context();
  Exprs index = context.indices(sym::Role::kDim, window.sizes);
  if (window == base) return index;
  auto runs = factor(base, window);
  if (!runs) {
    const auto pin = [&](Expr e) {
      assume(equal(e, value_of(e)));
      return value_of(e);
    };
    runs = factor(base.map(pin), window.map(pin));
  }
  KILN_CHECK(runs.has_value(), window, " does not lie within ", base);
  const Expr zero = context.constant(0);
  Exprs map(base.sizes.size(), zero);
  for (const Run& run : *runs) {
    assume(at_most(zero, run.start));
    for (const Expr step : run.steps) assume(at_most(zero, step));
    assume(less(run.last, run.size));
    Shape sizes;
    for (const int dim : run.dims) sizes.push_back(base.sizes[dim]);
    const Exprs parts = unflatten(dot(context, index, run.steps) + run.start, sizes);
    for (size_t k = 0; k < parts.size(); ++k) map[run.dims[k]] = parts[k];
  }
  return map;
}

}  // namespace kiln::capture
