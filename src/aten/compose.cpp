#include "aten/compose.h"

#include <algorithm>
#include <numeric>

namespace kiln::aten {

Term sign(Term x) {
  if (x->dtype == DType::kBool) return x;
  return cast(gt(x, 0), x->dtype) - cast(lt(x, 0), x->dtype);
}

Term signs_differ(Term rest, Term divisor) { return ne(rest, 0) & ne(lt(rest, 0), lt(divisor, 0)); }

Term floor_divide(Term x, Term y) {
  const Term rest = ir::apply(Op::kFmod, {x, y});
  const Term borrow = signs_differ(rest, y);
  if (!is_float(x->dtype)) return x / y - cast(borrow, x->dtype);
  // x / y can round up to a whole number; the exact remainder cannot.
  const Term whole = (x - rest) / y;
  const Term quotient = where(borrow, whole - 1, whole);
  const Term floored = floor(quotient);
  const Term nearest = where(gt(quotient - floored, 0.5), floored + 1, floored);
  const Term signed_zero = ir::apply(Op::kCopysign, {0, x / y});
  return where(eq(y, 0), x / y, where(eq(quotient, 0), signed_zero, nearest));
}

std::vector<int> dim_range(int begin, int end) {
  std::vector<int> dims(std::max(end - begin, 0));
  std::iota(dims.begin(), dims.end(), begin);
  return dims;
}

Expr count_along(Term x, const std::vector<int>& dims) {
  Expr count = context_of(x).constant(1);
  for (const int dim : dims) count = count * x->shape[dim];
  return count;
}

Term mean(Term x, const std::vector<int>& dims) { return sum(x, dims) / count_along(x, dims); }

Term position_of(Term x, Term extreme, int dim) {
  const Expr size = x->shape[dim];
  const DType dtype = size->hi <= INT32_MAX ? DType::kI32 : DType::kI64;
  const Term matches = is_float(x->dtype) ? eq(x, extreme) | is_nan(x) : eq(x, extreme);
  return cast(reduce(Reducer::kMin, where(matches, positions(x, dim, dtype), size - 1), {dim}),
              DType::kI64);
}

Term at_least_1d(Term x) { return x->rank() == 0 ? reshape(x, {context_of(x).constant(1)}) : x; }

Term along(Term x, int dim, int rank) {
  Shape shape(rank, context_of(x).constant(1));
  shape[dim] = element_count(x);
  return reshape(x, std::move(shape));
}

Term wrap_index(Term index, Expr size) {
  index = cast(index, DType::kI64);
  return where(lt(index, 0), index + ir::Operand(size), index);
}

Term scatter_reduce(const Args& a, Reducer reducer, Term base, Term updates, Exprs map,
                    const std::vector<ir::Indirect>& indirect) {
  const bool is_atomic = a.rules().scatters_atomically;
  DType wide = math_type(base->dtype);
  if (wide == DType::kBool || (is_atomic && bytes_of(wide) < 4)) wide = DType::kI32;
  if (is_atomic && is_float(wide) && (reducer == Reducer::kSum || reducer == Reducer::kProd)) {
    if (a.settings().deterministic) throw Unsupported{"deterministic algorithms are on"};
    // Atomic updates come in any order. In float64 the order no longer shows in the rounded result.
    wide = DType::kF64;
  }
  return cast(scatter(cast(base, wide), cast(updates, wide), std::move(map), indirect, reducer),
              base->dtype);
}

}  // namespace kiln::aten
