// Compositions that several families of lowerings share.
#pragma once

#include <limits>

#include "aten/lowering.h"

namespace kiln::aten {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

inline Term sigmoid(Term x) { return 1 / (1 + exp(-x)); }
// A null weight stands for one.
inline Term scaled(Term x, Term weight) { return weight != nullptr ? x * weight : x; }
inline Term square(Term x) { return x * x; }
inline Term clamp(Term x, ir::Operand lo, ir::Operand hi) { return minimum(hi, maximum(lo, x)); }
Term sign(Term x);
// Whether a truncating division's remainder needs the divisor added, to round down instead.
Term signs_differ(Term rest, Term divisor);
Term floor_divide(Term x, Term y);

// The dimensions from `begin` up to `end`.
std::vector<int> dim_range(int begin, int end);
Expr count_along(Term x, const std::vector<int>& dims);
Term mean(Term x, const std::vector<int>& dims);
// The first position along `dim` at which `x` is `extreme`, or NaN; the dimension stays as size
// one.
Term position_of(Term x, Term extreme, int dim);

inline Term flatten(Term x) { return reshape(x, {element_count(x)}); }
// A 0-d value as one of size [1]; any other as it is.
Term at_least_1d(Term x);
// A 1-d value, shaped to broadcast along `dim` of a value of this rank.
Term along(Term x, int dim, int rank);
// Makes negative positions count from the end.
Term wrap_index(Term index, Expr size);

// `base` with `updates` folded in at `map`, in base's type.
Term scatter_reduce(const Args& a, Reducer reducer, Term base, Term updates, Exprs map,
                    const std::vector<ir::Indirect>& indirect);

}  // namespace kiln::aten
