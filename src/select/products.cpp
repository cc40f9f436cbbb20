#include "select/products.h"

#include "ir/decoding.h"

namespace kiln::select {
namespace {

// Gives the two matrices as views of [batch, rows, columns, inner].
std::pair<Term, Term> factors(const HeavyOp& op) {
  const Term left = op.operand(Role::kLeft);
  const Term right = op.operand(Role::kRight);
  const int rank = left->rank();
  std::vector<int> transposed = aten::dim_range(0, rank);
  std::swap(transposed[rank - 2], transposed[rank - 1]);
  const auto widened = [&](Term x, int at) {
    Shape shape = x->shape;
    shape.insert(shape.begin() + at, op.number(1));
    return reshape(x, std::move(shape));
  };
  return {widened(left, rank - 1), widened(permute(right, transposed), rank - 2)};
}

}  // namespace

bool has_vector(const HeavyOp& op) {
  return is_float(op.dtype()) && (op.shape().end()[-2].is(1) || op.shape().back().is(1) ||
                                  op.tensor(Role::kLeft)->shape.back().is(1));
}

bool has_decoded_factor(const HeavyOp& op) {
  return op.target().decodes_factors &&
         (ir::find_decoding(op.tensor(Role::kLeft)) || ir::find_decoding(op.tensor(Role::kRight)));
}

Term as_product(const HeavyOp& op) {
  auto [rows, columns] = factors(op);
  // Only a product can decode a factor quickly, so it serves for one row of the other too.
  const bool decodes = has_decoded_factor(op);
  if (decodes && !ir::find_decoding(columns)) std::swap(rows, columns);
  // A plain reduction would need the weight a second time, beside its packed form.
  const bool reads_panels = op.purpose().shares_folded_weights && op.shape().size() == 2;
  const Term product =
      ir::product(rows, columns, {rows->rank() - 1}, false, reads_panels || decodes);
  return with_addend(op, reshape(product, op.shape()));
}

Term as_reduction(const HeavyOp& op) {
  const auto [rows, columns] = factors(op);
  return with_addend(op, reshape(sum(rows * columns, {rows->rank() - 1}), op.shape()));
}

Term with_addend(const HeavyOp& op, Term product) {
  if (!op.has(Role::kAddend)) return product;
  const auto equals = [&](Role role, double number) {
    return op.tensor(role)->prim == ir::Prim::kConstant && op.tensor(role)->scalar.real() == number;
  };
  const auto factor = [&](Role role) { return cast(op.tensor(role), product->dtype); };
  if (!equals(Role::kAlpha, 1)) product = product * factor(Role::kAlpha);
  // With beta zero, a NaN in the addend is not passed on.
  if (equals(Role::kBeta, 0)) return product;
  return product + op.operand(Role::kAddend) * factor(Role::kBeta);
}

Term by_library(const HeavyOp& op, Call call, const Shape& shape) {
  call.writes_out = true;
  const Term left = op.tensor(Role::kLeft);
  const Term whole = op.call_library(
      std::move(call), {library_result(left, shape, aten::dim_range(0, left->rank()))})[0];
  return view(whole, op.shape(), op.indices(op.shape()));
}

}  // namespace kiln::select
