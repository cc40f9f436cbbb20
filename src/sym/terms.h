// The simplifier's view of an expression: a sum of monomials, each a product of atoms.
#pragma once

#include <algorithm>

#include "sym/expr.h"

namespace kiln::sym {

struct Polynomial {
  int64_t constant = 0;
  std::vector<ScaledExpr> terms;
};

Polynomial expand(Expr e);
Expr collect(Context& context, Polynomial polynomial);
Exprs atoms(Expr monomial);
Expr monomial(Context& context, int64_t coefficient, Exprs atoms);
// Whether each term of `part` but its constant stands in `whole`, with the same coefficient.
bool has_terms(const Polynomial& whole, Expr part);
struct Division {
  Expr quotient;
  Expr remainder;
};
// Splits `a` into divisor * quotient + remainder, taking out the terms that divide exactly.
Division take_multiples(Expr a, Expr divisor);
// Puts a quotient and a remainder back together: d*(x/d) + x%d is x. Null if there is no such pair.
Expr rejoin_remainder(Context& context, const Polynomial& sum);

inline int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}
inline int64_t wrapping_mul(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}
inline int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return wrapping_mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}
inline int64_t floor_mod(int64_t a, int64_t b) {
  return b == 0 ? 0 : wrapping_add(a, wrapping_mul(wrapping_mul(floor_div(a, b), b), -1));
}

// The value of a node that is not a variable, given those of its operands.
template <typename ValueOf>
int64_t combine(const Node& node, ValueOf value_of) {
  if (node.kind == Kind::kProduct) {
    int64_t total = 1;
    for (const ScaledExpr& term : node.terms) total = wrapping_mul(total, value_of(term.expr));
    return total;
  }
  if (node.kind == Kind::kConst || node.kind == Kind::kSum) {
    int64_t total = node.value;
    for (const auto& [factor, e] : node.terms) {
      total = wrapping_add(total, wrapping_mul(factor, value_of(e)));
    }
    return total;
  }
  const int64_t a = value_of(node.operand(0));
  const int64_t b = value_of(node.operand(1));
  if (node.kind == Kind::kFloorDiv) return floor_div(a, b);
  if (node.kind == Kind::kMod) return floor_mod(a, b);
  return node.kind == Kind::kMin ? std::min(a, b) : std::max(a, b);
}

}  // namespace kiln::sym
