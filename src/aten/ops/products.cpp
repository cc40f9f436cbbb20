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
  ops.add("mv dot vdot", [](const Args& a) { return vector_product(a, 0); });
  ops.add("addmv", [](const Args& a) { return add_term(a, vector_product(a, 1)); });
  ops.add("addr",
          [](const Args& a) { return add_term(a, along(a.operand(1), 0, 2) * a.operand(2)); });
  ops.add("linalg_cross", cross);
}

}  // namespace kiln::aten
