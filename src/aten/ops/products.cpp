// Matrix products. A CPU has generated kernels for them, and cuBLASLt does the work on a GPU,
// except for a product with a vector, which is a reduction like any other, and for a thin one.
#include <algorithm>

#include "aten/compose.h"
#include "aten/cublas.h"
#include "aten/thin_product.h"

namespace kiln::aten {
namespace {

// Below this in any dimension, a product is too light to pay for padded copies.
constexpr int64_t kSmallestPadded = 128;

// Where the two matrices, and the term to add, are among the arguments.
struct Form {
  size_t left;
  size_t right;
  bool adds;
};

Term add_term(const Args& a, Term product) {
  if (!a.equals(4, 1)) product = product * a.parameter(4);
  // With beta zero, a NaN in the term is not passed on.
  return a.equals(3, 0) ? product : product + a.operand(0) * a.parameter(3);
}

Term in_own_kernel(const Args& a, Form form) {
  const Term left = a.operand(form.left);
  const Term right = a.operand(form.right);
  // As [batch, rows, columns, inner].
  const int rank = left->rank();
  std::vector<int> transposed = dim_range(0, rank);
  std::swap(transposed[rank - 2], transposed[rank - 1]);
  const auto widened = [&](Term x, int at) {
    Shape shape = x->shape;
    shape.insert(shape.begin() + at, a.number(1));
    return reshape(x, std::move(shape));
  };
  const Term rows = widened(left, rank - 1);
  const Term columns = widened(permute(right, transposed), rank - 2);
  const Term total =
      a.multiplies_itself() ? ir::product(rows, columns, {rank}) : sum(rows * columns, {rank});
  const Term product = reshape(total, a.shape());
  return form.adds ? add_term(a, product) : product;
}

bool is_column_major(const Layout& layout) {
  const size_t rank = layout.sizes.size();
  return layout.strides[rank - 2].is(1) && !layout.strides[rank - 1].is(1);
}

// Padding for the rows, the inner dimension and the columns. Tensor cores need each matrix's
// contiguous dimension to be a multiple of 16 bytes. A size that varies is padded only if the
// example's needs it, since data that is padded already should not pay for copies.
std::array<Expr, 3> choose_padding(const Args& a, Form form) {
  const Layout& left = a.importer().layout(a.at(form.left).number);
  const Layout& right = a.importer().layout(a.at(form.right).number);
  const std::array sizes{left.sizes.end()[-2], left.sizes.back(), right.sizes.back()};
  const bool uses_tensor_cores =
      is_half(a.dtype()) || (a.dtype() == DType::kF32 && a.settings().allows_tf32);
  std::array padding{a.number(0), a.number(0), a.number(0)};
  if (!a.targets_gpu() || !uses_tensor_cores ||
      std::ranges::any_of(sizes, [](Expr size) { return size->hint < kSmallestPadded; })) {
    return padding;
  }
  const int64_t unit = 16 / bytes_of(a.dtype());
  for (const int contiguous : {is_column_major(left) ? 0 : 1, is_column_major(right) ? 1 : 2, 2}) {
    const Expr size = sizes[contiguous];
    if (size->hint % unit != 0) padding[contiguous] = sym::ceil_div(size, unit) * unit - size;
  }
  return padding;
}

// Argument `i` with zeros after its rows and columns, in the memory order that it has.
Argument padded(const Args& a, size_t i, Expr rows, Expr columns) {
  Term x = a.tensor(i);
  if (x->rank() < 2 || x->shape.end()[-2].is(1)) rows = a.number(0);
  if (x->rank() < 1 || x->shape.back().is(1)) columns = a.number(0);
  if (rows.is(0) && columns.is(0)) return a.importer().in_memory(a.at(i).number, false);
  // Transposed first, so that a matrix and its transpose share one padded copy.
  const bool transposes = x->rank() >= 2 && is_column_major(a.importer().layout(a.at(i).number));
  if (transposes) {
    std::vector<int> order = dim_range(0, x->rank());
    std::swap(order.end()[-2], order.back());
    x = permute(x, order);
    std::swap(rows, columns);
  }
  const Exprs before(x->rank(), a.number(0));
  Exprs after = before;
  after.back() = columns;
  if (!rows.is(0)) after.end()[-2] = rows;
  x = pad(x, before, after);
  Argument operand = contiguous_operand(x);
  if (transposes && operand.layout) {
    std::swap(operand.layout->sizes.end()[-2], operand.layout->sizes.back());
    std::swap(operand.layout->strides.end()[-2], operand.layout->strides.back());
  }
  return operand;
}

bool suits_cublas(const Args& a, const Argument& operand) {
  const ir::Node& node = *a.importer().graph().nodes()[operand.number];
  const Shape& sizes = operand.layout ? operand.layout->sizes : node.shape;
  const Exprs& strides = operand.layout ? operand.layout->strides : *node.strides;
  const auto runs_along = [&](int inner, int outer) {
    return strides.end()[inner].is(1) &&
           sym::is_nonnegative(strides.end()[outer] - sizes.end()[inner]);
  };
  return runs_along(-1, -2) || runs_along(-2, -1);
}

// The same product as a call that the runtime serves. `shape` is the padded result's.
Call through_cublas(const Args& a, Form form, const Call& call, const Shape& shape) {
  const auto matrix = [&](size_t i) {
    return suits_cublas(a, call.arguments[i]) ? call.arguments[i] : contiguous_operand(a.tensor(i));
  };
  const double alpha = form.adds ? a.real(4) : 1;
  const double beta = form.adds ? a.real(3) : 0;
  Argument addend;
  if (beta != 0) {
    const bool is_bias =
        a.tensor(0)->shape == Shape{a.shape().back()} && shape.size() == 2 && beta == 1;
    const Term x = is_bias ? a.tensor(0) : broadcast(a.tensor(0), a.shape());
    Exprs after;
    for (int dim = -x->rank(); dim < 0; ++dim)
      after.push_back(shape.end()[dim] - x->shape.end()[dim]);
    addend = contiguous_operand(pad(x, Exprs(x->rank(), a.number(0)), after));
  }
  return cublas_call(a, {matrix(form.left), matrix(form.right), addend, alpha, beta}, shape);
}

bool can_use_cublas(const Args& a, Form form) {
  const bool has_fixed_factors = !form.adds || (a.at(3).expr && a.at(3).expr.constant() &&
                                                a.at(4).expr && a.at(4).expr.constant());
  return has_cublas(a) && has_fixed_factors && a.tensor(form.left)->shape.back()->lo > 0;
}

Term product(const Args& a, Form form) {
  const Term left = a.tensor(form.left);
  if (left->dtype != a.dtype() || a.tensor(form.right)->dtype != a.dtype() ||
      (form.adds && a.tensor(0)->dtype != a.dtype())) {
    throw Unsupported{"its operands' types differ"};
  }
  const bool has_vector =
      a.shape().end()[-2].is(1) || a.shape().back().is(1) || left->shape.back().is(1);
  if ((has_vector && is_float(a.dtype())) || a.multiplies_itself()) return in_own_kernel(a, form);
  if (is_thin_and_varies(a, left, a.tensor(form.right))) {
    const Term total = thin_product(a, a.operand(form.left), a.operand(form.right));
    return form.adds ? add_term(a, total) : total;
  }

  const auto [rows, inner, columns] = choose_padding(a, form);
  Call call = a.call();
  call.borrows = call.writes_out = true;
  if (form.adds) call.arguments[0] = padded(a, 0, rows, columns);
  call.arguments[form.left] = padded(a, form.left, rows, inner);
  call.arguments[form.right] = padded(a, form.right, inner, columns);
  Shape shape = a.shape();
  shape.end()[-2] = shape.end()[-2] + rows;
  shape.back() = shape.back() + columns;
  if (can_use_cublas(a, form)) call = through_cublas(a, form, call, shape);
  const Term whole = a.importer().emit_call(
      std::move(call), {library_result(left, shape, dim_range(0, left->rank()))})[0];
  return view(whole, a.shape(), a.indices(a.shape()));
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
  ops.add("mm bmm", [](const Args& a) { return product(a, {0, 1, false}); });
  ops.add("addmm baddbmm", [](const Args& a) { return product(a, {1, 2, true}); });
  ops.add("mv dot vdot", [](const Args& a) { return vector_product(a, 0); });
  ops.add("addmv", [](const Args& a) { return add_term(a, vector_product(a, 1)); });
  ops.add("addr",
          [](const Args& a) { return add_term(a, along(a.operand(1), 0, 2) * a.operand(2)); });
  ops.add("linalg_cross", cross);
}

}  // namespace kiln::aten
