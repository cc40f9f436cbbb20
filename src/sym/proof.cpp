// Proves inequalities that constant bounds cannot, such as i*n + j < m*n for i < m and j < n.
#include "sym/terms.h"

namespace kiln::sym {
namespace {

// Constants wrap, so sums and multiples of a larger bound could prove what is false.
constexpr int64_t kLargestBound = int64_t{1} << 40;

Expr bound_over_indices(Expr e, bool upper);

// Null stands for "no bound known" here and below.
Expr bound_of_atom(Expr atom, bool upper) {
  if (!atom.uses_indices()) return atom;
  if (upper && atom->kind == Kind::kVar && atom->extent && atom->extent->lo < kLargestBound) {
    return bound_over_indices(atom->extent - 1, true);
  }
  if (atom->terms.size() == 2 && atom->operand(1)->lo >= 0 && !atom->operand(1).uses_indices()) {
    if (upper && atom->kind == Kind::kMod) return atom->operand(1) - 1;
    if (atom->kind == Kind::kFloorDiv) {
      const Expr bound = bound_over_indices(atom->operand(0), upper);
      return bound ? bound / atom->operand(1) : bound;
    }
  }
  const int64_t limit = upper ? atom->hi : atom->lo;
  return limit >= kLargestBound - 1 || limit <= -kLargestBound ? Expr()
                                                               : atom.context().constant(limit);
}

// The greatest or least value of `e` as its indices range, in terms of sizes.
Expr bound_over_indices(Expr e, bool upper) {
  if (!e.uses_indices()) return e;
  const Polynomial whole = expand(e);
  Expr total = e.context().constant(whole.constant);
  for (const auto& [coefficient, term] : whole.terms) {
    Expr product = e.context().constant(coefficient);
    // A product is monotonic in each factor only while all of them are nonnegative.
    const bool needs_signs = term->kind == Kind::kProduct && term.uses_indices();
    const bool raise = upper == (coefficient > 0);
    for (const Expr atom : atoms(term)) {
      const Expr bound = bound_of_atom(atom, raise);
      if (!bound || (needs_signs && (atom->lo < 0 || (!raise && bound->lo < 0)))) return {};
      product = product * bound;
    }
    total = total + product;
  }
  return total;
}

// Writes each atom as its least value plus a slack, which lets s*t - t cancel to a sum of
// nonnegative terms.
Expr with_slack(Expr e) {
  Context& context = e.context();
  const Polynomial whole = expand(e);
  Expr total = context.constant(whole.constant);
  for (const auto& [coefficient, term] : whole.terms) {
    Expr product = context.constant(coefficient);
    for (const Expr atom : atoms(term)) {
      const Node slack{
          .kind = Kind::kVar, .role = Role::kSlack, .value = atom->id, .hi = kInfinity};
      product = product * (atom->lo > 0 ? context.intern(slack) + atom->lo : atom);
    }
    total = total + product;
  }
  return total;
}

}  // namespace

bool is_nonnegative(Expr e) {
  if (e->lo >= 0) return true;
  if (e->hi < 0) return false;
  const Expr least = bound_over_indices(e, false);
  return least && (least->lo >= 0 || (!least.constant() && with_slack(least)->lo >= 0));
}

}  // namespace kiln::sym
