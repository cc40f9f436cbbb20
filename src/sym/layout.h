// Shapes and strides. Strides and offsets count elements.
#pragma once

#include "sym/text.h"

namespace kiln {

using Shape = Exprs;

// A strided window on a buffer.
struct Layout {
  Shape sizes;
  Exprs strides;
  Expr offset;
  bool operator==(const Layout&) const = default;
};

void append(std::string& out, const Layout& layout);

Expr element_count(sym::Context& context, std::span<const Expr> shape);
Expr dot(sym::Context& context, std::span<const Expr> index, std::span<const Expr> strides);
// How many elements lie from a tensor's first to its last, if it has any.
Expr span_of(sym::Context& context, const Shape& shape, const Exprs& strides);
// The index of element number `flat`, counting in row-major order.
Exprs unflatten(Expr flat, std::span<const Expr> shape);

// `order` lists the dimensions from the outermost in memory to the innermost.
Exprs dense_strides(const Shape& shape, std::span<const int> order);
Exprs contiguous_strides(const Shape& shape);
// The order that these strides have on the example input.
std::vector<int> memory_order(const Exprs& strides);

// These three ignore dimensions of size one.
bool same_strides(const Shape& shape, const Exprs& a, const Exprs& b);
bool is_dense(const Shape& shape, const Exprs& strides);
// Whether no two elements share an address.
bool is_non_overlapping(const Shape& shape, const Exprs& strides);

}  // namespace kiln
