#include "sym/layout.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/text.h"

namespace kiln {

void append(std::string& out, const Layout& layout) {
  out += cat('[', join(layout.sizes), "][", join(layout.strides), "] + ", layout.offset);
}

Expr element_count(sym::Context& context, std::span<const Expr> shape) {
  Expr count = context.constant(1);
  for (const Expr size : shape) count = count * size;
  return count;
}

Expr dot(sym::Context& context, std::span<const Expr> index, std::span<const Expr> strides) {
  Expr total = context.constant(0);
  for (size_t dim = 0; dim < index.size(); ++dim) total = total + index[dim] * strides[dim];
  return total;
}

Expr span_of(sym::Context& context, const Shape& shape, const Exprs& strides) {
  Expr span = context.constant(1);
  for (size_t dim = 0; dim < shape.size(); ++dim) span = span + (shape[dim] - 1) * strides[dim];
  return span;
}

Exprs unflatten(Expr flat, std::span<const Expr> shape) {
  Exprs index(shape.size());
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim].is(1)) {
      index[dim] = flat.context().constant(0);
    } else if (std::ranges::all_of(shape.first(dim), [](Expr size) { return size.is(1); })) {
      index[dim] = flat;
    } else {
      index[dim] = flat % shape[dim];
      flat = flat / shape[dim];
    }
  }
  return index;
}

Exprs dense_strides(const Shape& shape, std::span<const int> order) {
  Exprs strides(shape.size());
  if (shape.empty()) return strides;
  Expr stride = shape[0].context().constant(1);
  for (const int dim : order | std::views::reverse) {
    strides[dim] = stride;
    if (!shape[dim].is(0)) stride = stride * shape[dim];
  }
  return strides;
}

Exprs contiguous_strides(const Shape& shape) {
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  return dense_strides(shape, order);
}

std::vector<int> memory_order(const Exprs& strides) {
  std::vector<int> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int dim) { return strides[dim]->hint; });
  return order;
}

bool same_strides(const Shape& shape, const Exprs& a, const Exprs& b) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (!shape[dim].is(1) && a[dim] != b[dim]) return false;
  }
  return true;
}

bool is_dense(const Shape& shape, const Exprs& strides) {
  return same_strides(shape, strides, dense_strides(shape, memory_order(strides)));
}

bool is_non_overlapping(const Shape& shape, const Exprs& strides) {
  if (is_dense(shape, strides)) return true;
  Expr last = shape[0].context().constant(0);
  const std::vector<int> order = memory_order(strides);
  for (const int dim : order | std::views::reverse) {
    if (shape[dim].is(1)) continue;
    if (!sym::is_less(last, strides[dim])) return false;
    last = last + (shape[dim] - 1) * strides[dim];
  }
  return true;
}

}  // namespace kiln
