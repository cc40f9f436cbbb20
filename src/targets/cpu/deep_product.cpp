#include "targets/cpu/deep_product.h"

#include "base/integers.h"
#include "select/products.h"

namespace kiln::cpu {
namespace {

using ir::Role;
using ir::Term;

// In a smaller block of the result, packing takes about as long as multiplying.
constexpr int64_t kBlockSide = 64;
constexpr int64_t kShallowestPart = 256;

// Gives steps from `first` on as [parts, rows, 1, each] of the left operand, or as
// [parts, 1, columns, each] of the right.
Term in_parts(const select::HeavyOp& op, Role role, Expr first, int64_t parts, Expr each) {
  const int side = role == Role::kLeft ? 0 : 1;
  Shape shape{op.number(parts), op.number(1), op.number(1), each};
  shape[1 + side] = op.shape()[side];
  const Exprs index = op.indices(shape);
  Exprs map(2, first + index[0] * each + index[3]);
  map[side] = index[1 + side];
  return view(op.operand(role), shape, std::move(map));
}

}  // namespace

int64_t parts_of_depth(const select::HeavyOp& op) {
  if (op.shape().size() != 2 || select::has_vector(op) || select::has_decoded_factor(op)) return 1;
  const bool steps_are_rows =
      op.eager_strides(Role::kLeft)[0].is(1) && op.eager_strides(Role::kRight)[1].is(1);
  if (!steps_are_rows || !op.shape()[0].constant() || !op.shape()[1].constant()) return 1;
  const int64_t blocks =
      ceil_div(op.shape()[0]->value, kBlockSide) * ceil_div(op.shape()[1]->value, kBlockSide);
  const int64_t most = op.tensor(Role::kRight)->shape[0]->hint / kShallowestPart;
  return std::max<int64_t>(std::min(op.target().processors / std::max<int64_t>(blocks, 1), most),
                           1);
}

Term product_in_parts(const select::HeavyOp& op, int64_t parts) {
  const Expr depth = op.tensor(Role::kRight)->shape[0];
  const Expr each = depth / parts;
  const auto factor = [&](Role role) { return in_parts(op, role, op.number(0), parts, each); };
  Term total = sum(ir::product(factor(Role::kLeft), factor(Role::kRight), {3}, false), {0});
  if (const Expr rest = depth % parts; !rest.is(0)) {
    const auto last = [&](Role role) { return in_parts(op, role, each * parts, 1, rest); };
    total = total + sum(last(Role::kLeft) * last(Role::kRight), {3});
  }
  return with_addend(op, reshape(total, op.shape()));
}

}  // namespace kiln::cpu
