// Ops that copy elements to new places which do not depend on data.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

Term join_parts(const Args& a, bool adds_dim) {
  const int dim = a.dim(1, static_cast<int>(a.shape().size()));
  std::vector<Term> parts;
  for (Term part : a.tensors(0)) {
    // This also skips the 1-d empty tensor that stands for "nothing yet" at any rank.
    if (element_count(part).is(0)) continue;
    Shape shape = part->shape;
    if (adds_dim) shape.insert(shape.begin() + dim, a.number(1));
    if (shape.size() != a.shape().size()) throw Unsupported{"a part may be an empty placeholder"};
    parts.push_back(reshape(cast(part, a.dtype()), std::move(shape)));
  }
  return parts.empty() ? a.constant(a.dtype(), 0, a.shape()) : concat(parts, dim);
}

Term flip(const Args& a) {
  const Term x = a.tensor(0);
  if (a.sizes(1).empty()) return x;
  Exprs map = a.indices(x->shape);
  for (const int dim : a.dims(1, x->rank())) map[dim] = x->shape[dim] - 1 - map[dim];
  return view(x, x->shape, std::move(map));
}

Term roll(const Args& a) {
  const bool flattens = a.sizes(2).empty();
  const Term x = flattens ? flatten(a.tensor(0)) : a.tensor(0);
  const Exprs shifts = a.sizes(1);
  const std::vector<int> dims = a.dims(2, x->rank());
  Exprs map = a.indices(x->shape);
  for (size_t k = 0; k < dims.size(); ++k)
    map[dims[k]] = (map[dims[k]] - shifts[k]) % x->shape[dims[k]];
  return reshape(view(x, x->shape, std::move(map)), a.shape());
}

Term repeat(const Args& a) {
  const Term x = a.tensor(0);
  const Exprs index = a.indices(a.shape());
  Exprs map(index.end() - x->rank(), index.end());
  for (int dim = 0; dim < x->rank(); ++dim) map[dim] = map[dim] % x->shape[dim];
  return view(x, a.shape(), std::move(map));
}

// Splits dimensions as `parts` says, and reads them in `order`.
Term rearrange(const Args& a, Shape parts, std::initializer_list<int> order) {
  return reshape(permute(reshape(a.tensor(0), std::move(parts)), order), a.shape());
}

// Moves blocks of channels into the plane, or back.
Term shuffle_pixels(const Args& a, bool spreads) {
  const Shape& coarse = spreads ? a.tensor(0)->shape : a.shape();
  const Shape& fine = spreads ? a.shape() : a.tensor(0)->shape;
  const Expr planes = element_count(a.context(), std::span(fine).first(fine.size() - 2));
  const Expr factor = a.size(1);
  const Expr rows = coarse.end()[-2];
  if (spreads) return rearrange(a, {planes, factor, factor, rows, coarse.back()}, {0, 3, 1, 4, 2});
  return rearrange(a, {planes, rows, factor, coarse.back(), factor}, {0, 2, 4, 1, 3});
}

Term shuffle_channels(const Args& a) {
  const Shape& shape = a.shape();
  const Expr plane = element_count(a.context(), std::span(shape).subspan(2));
  return rearrange(a, {shape[0], a.size(1), shape[1] / a.size(1), plane}, {0, 2, 1, 3});
}

}  // namespace

void add_movement(Registry& ops) {
  ops.add("cat", [](const Args& a) { return join_parts(a, false); });
  ops.add("stack", [](const Args& a) { return join_parts(a, true); });
  ops.add("flip", flip);
  ops.add("roll", roll);
  ops.add("repeat", repeat);
  ops.add("pixel_shuffle", [](const Args& a) { return shuffle_pixels(a, true); });
  ops.add("pixel_unshuffle", [](const Args& a) { return shuffle_pixels(a, false); });
  ops.add("channel_shuffle", shuffle_channels);
}

}  // namespace kiln::aten
