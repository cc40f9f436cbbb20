#include "capture/geometry.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"

namespace kiln::capture {
namespace {

// The dimensions that have neighbours, outermost first.
std::vector<int> spread_dims(const Geometry& geometry) {
  std::vector<int> dims;
  for (int dim = 0; dim < std::ssize(geometry.sizes); ++dim) {
    if (geometry.sizes[dim] > 1) dims.push_back(dim);
  }
  std::ranges::stable_sort(dims, std::greater(), [&](int dim) { return geometry.strides[dim]; });
  return dims;
}

// Dimensions of a base that count as one, and a window's index along them, which is linear.
struct Run {
  std::vector<int> dims;
  int64_t size;
  int64_t stride;
  int64_t start = 0;
  std::vector<int64_t> steps;  // for each dimension of the window
};

std::vector<Run> runs_of(const Geometry& base, bool merges) {
  std::vector<Run> runs;
  for (const int dim : spread_dims(base)) {
    const int64_t size = base.sizes[dim];
    const int64_t stride = base.strides[dim];
    if (stride == 0) break;
    if (!merges || runs.empty() || runs.back().stride != size * stride) runs.push_back({{}, 1, 0});
    runs.back().dims.push_back(dim);
    runs.back().size *= size;
    runs.back().stride = stride;
  }
  return runs;
}

// Writes the window's offset and strides in the digits of the runs. No digit may carry.
std::optional<std::vector<Run>> factor(const Geometry& base, const Geometry& window, bool merges) {
  std::vector<Run> runs = runs_of(base, merges);
  int64_t offset = window.offset - base.offset;
  if (offset < 0 || base.count() == 0) return std::nullopt;
  std::vector<int64_t> strides = window.strides;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (window.sizes[dim] == 1) strides[dim] = 0;
  }
  for (Run& run : runs) {
    int64_t last = run.start = offset / run.stride;
    offset %= run.stride;
    for (size_t dim = 0; dim < strides.size(); ++dim) {
      last += run.steps.emplace_back(strides[dim] / run.stride) * (window.sizes[dim] - 1);
      strides[dim] %= run.stride;
    }
    if (last >= run.size) return std::nullopt;
  }
  if (offset != 0 || std::ranges::count(strides, 0) != std::ssize(strides)) return std::nullopt;
  return runs;
}

std::optional<std::vector<Run>> factor(const Geometry& base, const Geometry& window) {
  auto runs = factor(base, window, false);
  return runs ? runs : factor(base, window, true);
}

}  // namespace

int64_t Geometry::count() const {
  int64_t total = 1;
  for (const int64_t size : sizes) total *= size;
  return total;
}

int64_t Geometry::end() const {
  if (count() == 0) return offset;
  int64_t last = offset;
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return last + 1;
}

bool Geometry::may_overlap_itself() const {
  if (count() == 0) return false;
  int64_t last = 0;
  const std::vector<int> dims = spread_dims(*this);
  for (const int dim : dims | std::views::reverse) {
    if (strides[dim] <= last) return true;
    last += (sizes[dim] - 1) * strides[dim];
  }
  return false;
}

Geometry Geometry::packed() const {
  Geometry result{sizes, strides};
  if (is_dense()) return result;
  int64_t stride = 1;
  const std::vector<int> dims = spread_dims(*this);
  for (const int dim : dims | std::views::reverse) {
    result.strides[dim] = stride;
    stride *= sizes[dim];
  }
  return result;
}

Layout Geometry::layout(sym::Context& context) const {
  return {context.constants(sizes), context.constants(strides), context.constant(offset)};
}

void append(std::string& out, const Geometry& geometry) {
  out += cat('[', join(geometry.sizes), "][", join(geometry.strides), "] + ", geometry.offset);
}

bool contains(const Geometry& base, const Geometry& window) {
  return window.count() == 0 || window == base || factor(base, window);
}

Exprs locate(sym::Context& context, const Geometry& base, const Geometry& window) {
  Exprs index = context.indices(sym::Role::kDim, context.constants(window.sizes));
  if (window == base) return index;
  const auto runs = factor(base, window);
  KILN_CHECK(runs.has_value(), window, " does not lie within ", base);
  Exprs map(base.sizes.size(), context.constant(0));
  for (const Run& run : *runs) {
    Shape sizes;
    for (const int dim : run.dims) sizes.push_back(context.constant(base.sizes[dim]));
    const Exprs parts =
        unflatten(dot(context, index, context.constants(run.steps)) + run.start, sizes);
    for (size_t k = 0; k < parts.size(); ++k) map[run.dims[k]] = parts[k];
  }
  return map;
}

}  // namespace kiln::capture
