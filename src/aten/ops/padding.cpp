// Padding with a constant, a mirror image or the edge. Negative amounts crop.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

struct Amounts {
  // The argument lists pairs, from the last dimension backwards.
  Amounts(const Args& a, size_t position) : before(a.shape().size(), a.number(0)), after(before) {
    const Exprs given = a.sizes(position);
    for (size_t k = 0; k < given.size(); ++k)
      (k % 2 == 0 ? before : after)[before.size() - 1 - k / 2] = given[k];
  }

  Exprs before;
  Exprs after;
};

Term constant_pad(const Args& a) {
  const Term x = a.tensor(0);
  const auto [before, after] = Amounts(a, 1);
  const Term fill = a.value(2, a.dtype());
  if (fill->prim == ir::Prim::kConstant) return pad(x, before, after, fill->scalar);
  return where(pad(a.constant(DType::kBool, 1, x->shape), before, after), pad(x, before, after),
               fill);
}

Term edge_pad(const Args& a, bool mirrors) {
  const Term x = a.tensor(0);
  const auto [before, after] = Amounts(a, 1);
  Exprs map = a.indices(a.shape());
  for (int dim = 0; dim < x->rank(); ++dim) {
    const Expr at = map[dim] - before[dim];
    const Expr last = x->shape[dim] - 1;
    if (before[dim].is(0) && after[dim].is(0)) continue;
    const Expr from_start = sym::max(at, mirrors ? -at : a.number(0));
    map[dim] = sym::min(from_start, mirrors ? last * 2 - at : last);
  }
  return view(x, a.shape(), std::move(map));
}

// Undoes the padding of one dimension, adding what was padded to where it came from.
Term fold_edges(const Args& a, Term gradient, int dim, Expr before, bool mirrors) {
  Shape shape = gradient->shape;
  shape[dim] = a.shape()[dim];
  const Exprs index = a.indices(shape);
  const Expr own = index[dim];
  const Expr last = shape[dim] - 1;
  const Expr padded = gradient->shape[dim];
  const auto read = [&](Term from, Expr at, Expr applies) {
    Exprs map = index;
    map[dim] = at;
    return view(from, shape, std::move(map), {at, from->shape[dim] - 1 - at, applies});
  };
  const Expr zero = a.number(0);
  const Term inside = read(gradient, own + before, zero);
  if (mirrors) {
    return inside + read(gradient, before - own, own - 1) +
           read(gradient, before + last * 2 - own, last - 1 - own);
  }
  const auto total = [&](Expr begin, Expr end) {
    begin = sym::min(sym::max(begin, zero), padded);
    return sum(slice(gradient, dim, begin, sym::min(sym::max(end, begin), padded) - begin), {dim});
  };
  return inside + read(total(zero, before), zero, -own) +
         read(total(before + last + 1, padded), zero, own - last);
}

Term edge_pad_backward(const Args& a, bool mirrors) {
  const auto [before, after] = Amounts(a, 2);
  Term gradient = a.operand(0);
  for (int dim = 0; dim < gradient->rank(); ++dim) {
    if (!before[dim].is(0) || !after[dim].is(0))
      gradient = fold_edges(a, gradient, dim, before[dim], mirrors);
  }
  return gradient;
}

}  // namespace

void add_padding(Registry& ops) {
  ops.add("constant_pad_nd", constant_pad);
  for (const bool mirrors : {true, false}) {
    for (const int rank : {1, 2, 3}) {
      const std::string name = cat(mirrors ? "reflection" : "replication", "_pad", rank, 'd');
      ops.add(name, [mirrors](const Args& a) { return edge_pad(a, mirrors); });
      ops.add(name + "_backward",
              [mirrors](const Args& a) { return edge_pad_backward(a, mirrors); });
    }
  }
}

}  // namespace kiln::aten
