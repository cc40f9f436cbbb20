// Sums, products, extremes and traversals.
#include "sym/terms.h"

namespace kiln::sym {
namespace {

Expr extreme(Kind kind, Expr a, Expr b) {
  if (is_nonnegative(b - a)) return kind == Kind::kMin ? a : b;
  if (is_nonnegative(a - b)) return kind == Kind::kMin ? b : a;
  if (b->id < a->id) std::swap(a, b);
  return a.context().intern({.kind = kind, .terms = {{1, a}, {1, b}}});
}

void add_scaled(Polynomial& total, Expr e, int64_t factor) {
  if (e->kind != Kind::kConst && e->kind != Kind::kSum) return total.terms.push_back({factor, e});
  total.constant = wrapping_add(total.constant, wrapping_mul(e->value, factor));
  for (const auto& [coefficient, term] : e->terms) {
    total.terms.push_back({wrapping_mul(coefficient, factor), term});
  }
}

// `roles` is the set that `replacement` can affect; other subtrees are left alone.
template <typename Replacement>
Expr rewrite(Expr e, unsigned roles, const Replacement& replacement) {
  if ((e->roles & roles) == 0) return e;
  const auto operand = [&](size_t which) { return rewrite(e->operand(which), roles, replacement); };
  switch (e->kind) {
    case Kind::kSum: {
      Polynomial total{e->value, {}};
      for (size_t k = 0; k < e->terms.size(); ++k) {
        add_scaled(total, operand(k), e->terms[k].coefficient);
      }
      return collect(e.context(), std::move(total));
    }
    case Kind::kProduct: {
      Expr total = operand(0);
      for (size_t k = 1; k < e->terms.size(); ++k) total = total * operand(k);
      return total;
    }
    case Kind::kFloorDiv:
      return operand(0) / operand(1);
    case Kind::kMod:
      return operand(0) % operand(1);
    case Kind::kMin:
    case Kind::kMax:
      return extreme(e->kind, operand(0), operand(1));
    default: {
      const Expr value = replacement(e);
      return value ? value : e;
    }
  }
}

}  // namespace

Polynomial expand(Expr e) {
  Polynomial result;
  add_scaled(result, e, 1);
  return result;
}

Expr collect(Context& context, Polynomial polynomial) {
  auto& terms = polynomial.terms;
  std::ranges::sort(terms, {}, [](const ScaledExpr& term) { return term.expr->id; });
  for (size_t k = 1; k < terms.size(); ++k) {
    if (terms[k].expr != terms[k - 1].expr) continue;
    terms[k].coefficient = wrapping_add(terms[k].coefficient, terms[k - 1].coefficient);
    terms[k - 1].coefficient = 0;
  }
  std::erase_if(terms, [](const ScaledExpr& term) { return term.coefficient == 0; });
  if (terms.empty()) return context.constant(polynomial.constant);
  if (terms.size() == 1 && terms[0].coefficient == 1 && polynomial.constant == 0) {
    return terms[0].expr;
  }
  if (const Expr rejoined = rejoin_remainder(context, polynomial)) return rejoined;
  return context.intern(
      {.kind = Kind::kSum, .value = polynomial.constant, .terms = std::move(terms)});
}

Exprs atoms(Expr monomial) {
  if (monomial->kind != Kind::kProduct) return {monomial};
  Exprs result;
  for (const ScaledExpr& term : monomial->terms) result.push_back(term.expr);
  return result;
}

Expr monomial(Context& context, int64_t coefficient, Exprs atoms) {
  if (atoms.empty()) return context.constant(coefficient);
  if (atoms.size() == 1) return atoms[0] * coefficient;
  std::ranges::sort(atoms, {}, [](Expr atom) { return atom->id; });
  Node product{.kind = Kind::kProduct};
  for (const Expr atom : atoms) product.terms.push_back({1, atom});
  return context.intern(std::move(product)) * coefficient;
}

bool has_terms(const Polynomial& whole, Expr part) {
  return std::ranges::all_of(expand(part).terms, [&](const ScaledExpr& term) {
    return std::ranges::find(whole.terms, term) != whole.terms.end();
  });
}

Expr operator+(Expr a, Expr b) {
  if (a.is(0)) return b;
  if (b.is(0)) return a;
  Polynomial total = expand(a);
  add_scaled(total, b, 1);
  return collect(a.context(), std::move(total));
}

Expr operator*(Expr a, int64_t b) {
  if (b == 1 || a.is(0)) return a;
  Polynomial total;
  add_scaled(total, a, b);
  return collect(a.context(), std::move(total));
}

Expr operator*(Expr a, Expr b) {
  if (b.constant()) return a * b->value;
  if (a.constant()) return b * a->value;
  const Polynomial left = expand(a);
  const Polynomial right = expand(b);
  Polynomial total;
  add_scaled(total, b, left.constant);
  for (const auto& [left_factor, left_term] : left.terms) {
    add_scaled(total, left_term, wrapping_mul(left_factor, right.constant));
    for (const auto& [right_factor, right_term] : right.terms) {
      Exprs both = atoms(left_term);
      for (const Expr atom : atoms(right_term)) both.push_back(atom);
      add_scaled(total, monomial(a.context(), 1, std::move(both)),
                 wrapping_mul(left_factor, right_factor));
    }
  }
  return collect(a.context(), std::move(total));
}

Expr min(Expr a, Expr b) { return extreme(Kind::kMin, a, b); }
Expr max(Expr a, Expr b) { return extreme(Kind::kMax, a, b); }

bool Expr::uses(Expr variable) const {
  if (*this == variable) return node_->kind == Kind::kVar;
  if ((node_->roles & variable->roles) == 0) return false;
  return std::ranges::any_of(node_->terms,
                             [&](const ScaledExpr& term) { return term.expr.uses(variable); });
}

Expr substitute(Expr e, const std::function<Expr(Expr)>& replacement) {
  return rewrite(e, ~0U, replacement);
}

Expr substitute(Expr e, Role role, std::span<const Expr> values) {
  return rewrite(e, 1U << static_cast<int>(role), [&](Expr var) { return values[var->value]; });
}

Expr substitute(Expr e, Expr variable, Expr value) {
  return rewrite(e, variable->roles, [&](Expr var) { return var == variable ? value : Expr(); });
}

void visit(Expr e, const std::function<void(Expr)>& visitor) {
  for (const ScaledExpr& term : e->terms) visit(term.expr, visitor);
  visitor(e);
}

int64_t evaluate(Expr e, const std::function<int64_t(Expr)>& value_of_variable) {
  if (e->kind == Kind::kVar) return value_of_variable(e);
  return combine(*e.operator->(),
                 [&](Expr operand) { return evaluate(operand, value_of_variable); });
}

}  // namespace kiln::sym
