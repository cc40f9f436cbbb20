// Quotients and remainders. Chains of reshapes produce them, and these rules take them out again.
#include <numeric>

#include "sym/terms.h"

namespace kiln::sym {
namespace {

Expr divide_term(const ScaledExpr& term, const ScaledExpr& divisor) {
  if (term.coefficient % divisor.coefficient != 0) return {};
  Exprs left = atoms(term.expr);
  for (const Expr atom : atoms(divisor.expr)) {
    const auto found = std::ranges::find(left, atom);
    if (found == left.end()) return {};
    left.erase(found);
  }
  return monomial(term.expr.context(), term.coefficient / divisor.coefficient, std::move(left));
}

bool is_within(Expr e, Expr end) { return is_nonnegative(e) && is_less(e, end); }

// The part of `term` that it shares with `divisor`.
Expr common_factor(const ScaledExpr& term, Expr divisor) {
  Context& context = divisor.context();
  Exprs shared;
  for (const Expr atom : atoms(term.expr)) {
    if (atom.uses_indices() || atom->lo < 0) continue;
    if (const auto rest = exact_div(divisor, atom)) {
      shared.push_back(atom);
      divisor = *rest;
    }
  }
  const Polynomial rest = expand(divisor);
  int64_t factor = std::gcd(term.coefficient, rest.constant);
  for (const ScaledExpr& other : rest.terms) factor = std::gcd(factor, other.coefficient);
  return monomial(context, factor, std::move(shared));
}

// a = unit * high + low, where the unit divides the divisor and 0 <= low < unit.
struct Digits {
  Expr unit;
  Expr high;
  Expr low;
  Expr divisor;  // in units
};

std::optional<Digits> split_digits(Expr a, Expr divisor) {
  for (const ScaledExpr& term : expand(a).terms) {
    const Expr unit = common_factor(term, divisor);
    if (unit.is(1) || unit == divisor) continue;
    const auto [high, low] = take_multiples(a, unit);
    const auto units = exact_div(divisor, unit);
    if (units && is_within(low, unit)) return Digits{unit, high, low, *units};
  }
  return std::nullopt;
}

Expr plain(Kind kind, Expr a, Expr b) {
  const Expr e = a.context().intern({.kind = kind, .terms = {{1, a}, {1, b}}});
  return e->lo == e->hi ? a.context().constant(e->lo) : e;
}

bool has_usual_divisor(Expr e, Kind kind) { return e->kind == kind && e->operand(1)->lo >= 0; }

// The quotient of `a`, which has no multiples of the divisor left, if that is a constant.
std::optional<int64_t> fixed_quotient(Expr a, Expr divisor) {
  if (!divisor.constant()) return is_within(a, divisor) ? std::optional(0) : std::nullopt;
  if (a->lo <= -kInfinity || a->hi == kInfinity) return std::nullopt;
  const int64_t least = floor_div(a->lo, divisor->value);
  return least == floor_div(a->hi, divisor->value) ? std::optional(least) : std::nullopt;
}

// Given `term`, a multiple of `remainder`, looks in `sum` for the digits above it.
Expr rejoin(Context& context, const Polynomial& sum, const ScaledExpr& term, Expr remainder) {
  const Expr x = remainder->operand(0);
  const Expr divisor = remainder->operand(1);
  const Expr weight = divide_term(term, {1, remainder});
  const Expr quotient = x / divisor;
  const auto replace = [&](Expr upper, Expr joined) -> Expr {
    const Expr part = weight * divisor * upper;
    if (upper.constant() || !has_terms(sum, part)) return {};
    Polynomial rest = sum;
    rest.terms.push_back({-term.coefficient, term.expr});
    const Polynomial removed = expand(-part);
    rest.constant += removed.constant;
    rest.terms.insert(rest.terms.end(), removed.terms.begin(), removed.terms.end());
    return collect(context, std::move(rest)) + weight * joined;
  };
  if (const Expr whole = replace(quotient, x)) return whole;
  for (const ScaledExpr& other : sum.terms) {
    for (const Expr atom : atoms(other.expr)) {
      if (!has_usual_divisor(atom, Kind::kMod) || atom->operand(0) != quotient) continue;
      if (const Expr whole = replace(atom, x % (divisor * atom->operand(1)))) return whole;
    }
  }
  return {};
}

}  // namespace

Division take_multiples(Expr a, Expr divisor) {
  Context& context = a.context();
  if (const auto d = divisor.constant()) {
    const Polynomial whole = expand(a);
    Polynomial quotient{floor_div(whole.constant, *d), {}};
    Polynomial remainder{floor_mod(whole.constant, *d), {}};
    for (const auto& [factor, e] : whole.terms) {
      if (floor_mod(factor, *d) == 0) {
        quotient.terms.push_back({floor_div(factor, *d), e});
      } else {
        remainder.terms.push_back({factor, e});
      }
    }
    return {collect(context, std::move(quotient)), collect(context, std::move(remainder))};
  }
  const ScaledExpr lead = std::ranges::max(
      expand(divisor).terms, {}, [](const ScaledExpr& term) { return atoms(term.expr).size(); });
  Division result{context.constant(0), a};
  for (const ScaledExpr& term : expand(a).terms) {
    const Expr part = divide_term(term, lead);
    if (part && has_terms(expand(result.remainder), part * divisor)) {
      result = {result.quotient + part, result.remainder - part * divisor};
    }
  }
  return result;
}

Expr rejoin_remainder(Context& context, const Polynomial& sum) {
  if (sum.terms.size() < 2) return {};
  for (const ScaledExpr& term : sum.terms) {
    if (term.expr->kind != Kind::kMod && term.expr->kind != Kind::kProduct) continue;
    for (const Expr atom : atoms(term.expr)) {
      if (!has_usual_divisor(atom, Kind::kMod)) continue;
      if (const Expr whole = rejoin(context, sum, term, atom)) return whole;
    }
  }
  return {};
}

std::optional<Expr> exact_div(Expr a, Expr b) {
  if (b.is(0)) return std::nullopt;
  if (b.is(1)) return a;
  const auto [quotient, remainder] = take_multiples(a, b);
  return remainder.is(0) ? std::optional(quotient) : std::nullopt;
}

bool is_multiple(Expr a, int64_t b) {
  if (a->kind == Kind::kMin || a->kind == Kind::kMax) {
    return is_multiple(a->operand(0), b) && is_multiple(a->operand(1), b);
  }
  return exact_div(a, a.context().constant(b)).has_value();
}

Expr operator/(Expr a, Expr b) {
  if (b.is(1)) return a;
  if (b.is(0) || a.is(0)) return a.context().constant(0);
  if (b.constant() && b->value < 0) return -a / -b;
  if (b->lo < 0) return plain(Kind::kFloorDiv, a, b);
  const auto [whole, rest] = take_multiples(a, b);
  if (const auto fixed = fixed_quotient(rest, b)) return whole + *fixed;
  if (const auto digits = split_digits(rest, b)) return whole + digits->high / digits->divisor;
  if (has_usual_divisor(rest, Kind::kFloorDiv)) {
    return whole + rest->operand(0) / (rest->operand(1) * b);
  }
  if (has_usual_divisor(rest, Kind::kMod)) {
    if (const auto count = exact_div(rest->operand(1), b)) {
      return whole + rest->operand(0) / b % *count;
    }
  }
  return whole + plain(Kind::kFloorDiv, rest, b);
}

Expr operator%(Expr a, Expr b) {
  if (b.is(0) || b.is(1) || a.is(0)) return a.context().constant(0);
  if (b.constant() && b->value < 0) return -(-a % -b);
  if (b->lo < 0) return plain(Kind::kMod, a, b);
  const Expr rest = take_multiples(a, b).remainder;
  if (const auto fixed = fixed_quotient(rest, b)) return rest - b * *fixed;
  if (const auto digits = split_digits(rest, b)) {
    return digits->high % digits->divisor * digits->unit + digits->low;
  }
  if (has_usual_divisor(rest, Kind::kMod) && exact_div(rest->operand(1), b)) {
    return rest->operand(0) % b;
  }
  return plain(Kind::kMod, rest, b);
}

}  // namespace kiln::sym
