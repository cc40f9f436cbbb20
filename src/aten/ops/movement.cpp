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
  const Term x = flattens ? reshape(a.tensor(0), {element_count(a.tensor(0))}) : a.tensor(0);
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

Term constant_pad(const Args& a) {
  const Term x = a.tensor(0);
  const Exprs amounts = a.sizes(1);
  Exprs before(x->rank(), a.number(0));
  Exprs after = before;
  for (size_t k = 0; k < amounts.size(); ++k)
    (k % 2 == 0 ? before : after)[x->rank() - 1 - k / 2] = amounts[k];
  const Term fill = a.value(2, a.dtype());
  if (fill->prim == ir::Prim::kConstant) return pad(x, before, after, fill->scalar);
  return where(pad(a.constant(DType::kBool, 1, x->shape), before, after), pad(x, before, after),
               fill);
}

}  // namespace

void add_movement(Registry& ops) {
  ops.add("cat", [](const Args& a) { return join_parts(a, false); });
  ops.add("stack", [](const Args& a) { return join_parts(a, true); });
  ops.add("flip", flip);
  ops.add("roll", roll);
  ops.add("repeat", repeat);
  ops.add("constant_pad_nd", constant_pad);
}

}  // namespace kiln::aten
