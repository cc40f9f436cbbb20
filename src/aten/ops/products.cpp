// Products of matrices, which are heavy ops, and of vectors, which are reductions.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

Term add_term(const Args& a, Term product) {
  if (!a.equals(4, 1)) product = product * a.parameter(4);
  // With beta zero, a NaN in the term is not passed on.
  return a.equals(3, 0) ? product : product + a.operand(0) * a.parameter(3);
}

// `left` is the position of the first matrix. An addend comes before it, if there is one.
ir::Node matrix_product(const Args& a, int left) {
  for (int i = 0; i < left + 2; ++i) {
    if (a.tensor(i)->dtype != a.dtype()) throw Unsupported{"its operands' types differ"};
  }
  std::vector<ir::OperandRole> roles{{Role::kLeft, left}, {Role::kRight, left + 1}};
  if (left > 0)
    roles.insert(roles.end(), {{Role::kAddend, 0}, {Role::kBeta, 3}, {Role::kAlpha, 4}});
  return a.heavy(Heavy::kMatrixProduct, roles, {},
                 a.dtype() == DType::kF32 && a.settings().allows_tf32);
}

ir::Node quantized_product(const Args& a, std::vector<ir::OperandRole> roles, bool is_transposed) {
  roles.insert(roles.begin(), {{Role::kLeft, 0}, {Role::kRight, 1}});
  return a.heavy(Heavy::kQuantizedProduct, roles, {a.number(is_transposed ? 1 : 0)});
}

ir::Node scaled_product(const Args& a) {
  const auto serves = [&](size_t i, const Shape& by_line) {
    const Term scale = a.tensor(i);
    return scale->dtype == DType::kF32 && scale->rank() <= 2 &&
           (element_count(scale).is(1) || scale->shape == by_line);
  };
  if (!serves(2, {a.shape()[0], a.number(1)}) || !serves(3, {a.number(1), a.shape()[1]}) ||
      a.has(5) || is_float8(a.dtype()))
    throw Unsupported{"it scales by blocks, or gives 8-bit floats"};
  return quantized_product(a, {{Role::kAlpha, 2}, {Role::kBeta, 3}, {Role::kBias, 4}}, false);
}

// `codes` are [rows, depth], and each group has a scale and an offset.
Term dequantized(const Args& a, Term codes) {
  const Expr rows = codes->shape[0];
  const Expr depth = codes->shape[1];
  if (!sym::is_multiple(depth, a.integer(2))) throw Unsupported{"its last group is not whole"};
  const Expr groups = depth / a.integer(2);
  const Term levels = cast(reshape(codes, {rows, groups, depth / groups}), DType::kF32) - 8;
  const auto of_group = [&](int64_t which) {
    const Term both = reshape(a.tensor(3), {groups, rows, a.number(2)});
    return widen(permute(slice(both, 2, a.number(which), a.number(1)), std::array{1, 0, 2}));
  };
  return reshape(ir::apply(Op::kFma, {levels, of_group(0), of_group(1)}), codes->shape);
}

ir::Node product_with(const Args& a, Term weights) {
  ir::Node product = quantized_product(a, {}, true);
  product.operands[1] = weights;
  return product;
}

// The codes lie as [blocks, depth, half a block's rows].
ir::Node product_with_blocks_of_4_bits(const Args& a) {
  const Expr rows = a.shape()[1];
  const Expr depth = a.tensor(0)->shape[1];
  const int64_t block = a.settings().int4_block;
  if (block == 0 || !sym::is_multiple(rows, block))
    throw Unsupported{"its rows fill no whole blocks, or its layout is new to Kiln"};
  const Term bytes = reshape(a.tensor(1), {rows / block, depth, a.number(block / 2)});
  const Term codes =
      ir::concat({ir::apply(Op::kAnd, {bytes, 15}), ir::apply(Op::kShiftRight, {bytes, 4})}, 2);
  return product_with(a,
                      dequantized(a, reshape(permute(codes, std::array{0, 2, 1}), {rows, depth})));
}

// The codes lie as a warp's lanes feed tensor cores: [8 rows, span, 32 lanes, word]. Four lanes
// share a row, and each one's word has two neighbours from each eight of 32 steps.
ir::Node product_with_tiles_of_4_bits(const Args& a) {
  const Term packed = a.tensor(1);
  const Shape& tiles = packed->shape;
  const Expr rows = a.shape()[1];
  const Expr depth = a.tensor(0)->shape[1];
  if (packed->dtype != DType::kI32 || packed->rank() != 4 || !tiles[2].is(32) ||
      tiles[0] * 8 != rows || tiles[1] * tiles[3] * 32 != depth)
    throw Unsupported{"its layout is new to Kiln"};
  const Expr four = a.number(4);
  const Shape shape{tiles[0], a.number(8), tiles[1], tiles[3], four, four, a.number(2)};
  const Exprs at = a.indices(shape);
  const Term words = view(packed, shape, {at[0], at[2], at[1] * 4 + at[5], at[3]});
  const Term shifts = positions(words, 4, DType::kI32) * 4 + positions(words, 6, DType::kI32) * 16;
  const Term codes = ir::apply(Op::kAnd, {ir::apply(Op::kShiftRight, {words, shifts}), 15});
  return product_with(a, cast(dequantized(a, reshape(codes, {rows, depth})), a.dtype()));
}

ir::Node grouped_product(const Args& a) {
  if (a.has(3) || !a.has(2)) throw Unsupported{"it has a bias, or no offsets"};
  return a.heavy(Heavy::kGroupedProduct,
                 {{Role::kLeft, 0}, {Role::kRight, 1}, {Role::kOffsets, 2}});
}

Term vector_product(const Args& a, size_t left) {
  const Term terms = a.operand(left) * a.operand(left + 1);
  return reshape(sum(terms, {terms->rank() - 1}), a.shape());
}

Term cross(const Args& a) {
  const int dim = a.dim(2, static_cast<int>(a.shape().size()));
  const auto rotated = [&](size_t i, int64_t by) {
    Exprs map = a.indices(a.shape());
    map[dim] = (map[dim] + by) % 3;
    return view(broadcast(a.operand(i), a.shape()), a.shape(), std::move(map));
  };
  return rotated(0, 1) * rotated(1, 2) - rotated(0, 2) * rotated(1, 1);
}

}  // namespace

void add_products(Registry& ops) {
  ops.add_heavy("mm bmm", [](const Args& a) { return matrix_product(a, 0); });
  ops.add_heavy("addmm baddbmm", [](const Args& a) { return matrix_product(a, 1); });
  ops.add_heavy("_int_mm", [](const Args& a) { return quantized_product(a, {}, false); });
  ops.add_heavy("_weight_int8pack_mm",
                [](const Args& a) { return quantized_product(a, {{Role::kBeta, 2}}, true); });
  ops.add_heavy("_weight_int4pack_mm_for_cpu", product_with_blocks_of_4_bits);
  ops.add_heavy("_weight_int4pack_mm", product_with_tiles_of_4_bits);
  ops.add_heavy("_scaled_mm", scaled_product);
  ops.add_heavy("_grouped_mm", grouped_product);
  ops.add("mv dot vdot", [](const Args& a) { return vector_product(a, 0); });
  ops.add("addmv", [](const Args& a) { return add_term(a, vector_product(a, 1)); });
  ops.add("addr",
          [](const Args& a) { return add_term(a, along(a.operand(1), 0, 2) * a.operand(2)); });
  ops.add("linalg_cross", cross);
}

}  // namespace kiln::aten
