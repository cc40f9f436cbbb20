#include "capture/solution.h"

#include <algorithm>
#include <numeric>

#include "sym/rebuild.h"
#include "sym/terms.h"

namespace kiln::capture {
namespace {

using sym::Kind;
using Relation = Condition::Relation;
using Source = Symbol::Source;

// Sizes are bounded for 32-bit indices only if that lets them grow by this much.
constexpr int64_t kLeastRoom = 2;

// What is zero just when `zero` is, without the factors that cannot be.
Expr without_common_factors(Expr zero) {
  const sym::Polynomial whole = sym::expand(zero);
  if (whole.terms.empty() || zero->kind != Kind::kSum || whole.terms.size() == 1) return zero;
  int64_t divisor = whole.constant;
  for (const sym::ScaledExpr& term : whole.terms) divisor = std::gcd(divisor, term.coefficient);
  zero = zero / divisor;
  for (const Expr atom : sym::atoms(whole.terms[0].expr))
    zero = atom->lo > 0 ? sym::exact_div(zero, atom).value_or(zero) : zero;
  return zero;
}

bool mentions(Expr whole, Expr part) {
  bool is_found = false;
  sym::visit(whole, [&](Expr e) { is_found |= e == part; });
  return is_found;
}

}  // namespace

Solution::Solution(std::span<const Trace* const> traces, std::shared_ptr<sym::Context> context,
                   bool limits_tensors)
    : context_(std::move(context)) {
  for (const Trace* trace : traces) merge(*trace);
  for (const Expr e : traces[0]->symbols.given())
    symbols_.add_given(transplant(e, symbols_.context(), merged_[0]));
  domain_ = symbols_.domain();
  const Exprs all = symbols_.context().sizes();
  for (const Expr e : all) unknowns_.push_back({symbols_.all()[e->value], e->lo, e->hi, e});

  const auto simplest = [&](Expr zero) { return without_common_factors(reduce(zero)); };
  Exprs unsolved;
  for (const auto& [relation, e] : symbols_.conditions()) {
    if (relation == Relation::kZero && !solve_for_symbol(simplest(e))) unsolved.push_back(e);
  }
  for (const Expr e : unsolved) {
    if (!solve_for_symbol(simplest(e))) solve_by_multiple(simplest(e));
  }
  for (const Expr e : unsolved) solve_for_term(simplest(e));
  for (const auto& [relation, e] : symbols_.conditions()) {
    if (relation == Relation::kNonnegative) tighten(reduce(e));
  }
  for (const Expr e : all) {
    if (!replacements_.contains(e.operator->()) || e->hi == sym::kInfinity) continue;
    tighten(reduce(e) - e->lo);
    tighten(-reduce(e) + e->hi);
  }
  if (limits_tensors) limit_tensors(traces);
  make_sizes();
}

void Solution::merge(const Trace& trace) {
  const Symbols& own = trace.symbols;
  Exprs made;
  if (!merged_.empty())
    made.assign(merged_[0].begin(), merged_[0].begin() + trace.phases[0].symbols_end);
  const auto move = [&](Expr e) { return transplant(e, symbols_.context(), made); };
  const auto check = [](bool agrees) {
    if (!agrees) throw Refusal("its backward passes hold for different sizes");
  };
  for (int k = static_cast<int>(made.size()); k < trace.phases.back().symbols_end; ++k) {
    const Symbol& symbol = own.all()[k];
    const Expr e = own.context().sizes()[k];
    made.push_back(symbol.source == Source::kArithmetic
                       ? symbols_.compute(symbol.op, move(symbol.left), move(symbol.right))
                       : symbols_.add(symbol, e->lo, e->hi, e->hint));
    check(static_cast<bool>(made.back()));
  }
  for (const auto& [relation, e] :
       std::span(own.conditions()).first(trace.phases.back().conditions_end)) {
    const Condition condition{relation, move(e)};
    check(condition.holds());
    symbols_.add_condition(condition);
  }
  merged_.push_back(std::move(made));
}

Expr Solution::reduce(Expr e) {
  if (e.constant()) return e;
  if (e->kind != Kind::kVar) e = rebuild(e, e.context(), [&](Expr part) { return reduce(part); });
  const auto found = replacements_.find(e.operator->());
  return found != replacements_.end() ? reduce(found->second) : e;
}

bool Solution::is_early(Expr e) const {
  bool is_early = true;
  for_each_symbol(e, [&](Expr own) { is_early &= unknowns_[own->value].symbol.is_early; });
  return is_early;
}

// The equality may follow from those that only a step can check, or be one solution of several.
void Solution::replace(Expr old, Expr value) {
  replacements_[old.operator->()] = value;
  if (!is_early(old - value)) return;
  const auto as_given = [&](Expr symbol) { return unknowns_[symbol->value].value; };
  domain_.conditions.push_back({Relation::kZero, substitute(old - value, as_given)});
}

bool Solution::solve_for_symbol(Expr zero) {
  if (zero.constant()) return true;
  // A step's symbol can be written only in terms of those that are bound before it.
  Expr last;
  for_each_symbol(zero, [&](Expr own) {
    if (!is_early(own) && (!last || own->value > last->value)) last = own;
  });
  // The largest is likeliest to be a sum of the others, which then stay positive.
  const auto rank = [&](Expr e) { return std::pair(!unknowns_[e->value].symbol.is_size, e->hint); };
  Expr chosen;
  Expr value;
  for (const auto& [factor, term] : sym::expand(zero).terms) {
    if (term->kind != Kind::kVar || (last && term != last)) continue;
    const Expr rest = term * factor - zero;
    const auto quotient =
        sym::exact_div(factor < 0 ? -rest : rest, zero.context().constant(std::abs(factor)));
    if (!quotient || rest.uses(term) || (chosen && rank(term) < rank(chosen))) continue;
    chosen = term;
    value = *quotient;
  }
  if (chosen) replace(chosen, value);
  return static_cast<bool>(chosen);
}

// As where a length is cut into windows, which fit only some lengths.
bool Solution::solve_by_multiple(Expr zero) {
  Exprs symbols;
  std::set<int64_t> divisors;
  sym::visit(zero, [&](Expr e) {
    if (e->kind == Kind::kVar) symbols.push_back(e);
    if ((e->kind == Kind::kFloorDiv || e->kind == Kind::kMod) && e->operand(1).constant())
      divisors.insert(e->operand(1)->value);
  });
  if (!is_early(zero)) return false;
  for (const Expr symbol : symbols) {
    // One that holds for neighbouring lengths too, as padding to whole windows does, is no such.
    const auto holds_at = [&](int64_t shift) {
      return sym::evaluate(zero, [&](Expr e) { return e->hint + (e == symbol ? shift : 0); }) == 0;
    };
    if (holds_at(-1) || holds_at(1)) continue;
    for (const int64_t divisor : divisors) {
      const Unknown old = unknowns_[symbol->value];
      const int64_t rest = sym::floor_mod(symbol->hint, divisor);
      const int64_t lo = sym::floor_div(old.lo - rest + divisor - 1, divisor);
      const int64_t hi = sym::floor_div(old.hi - rest, divisor);
      const Expr count = zero.context().new_size(lo, hi, sym::floor_div(symbol->hint, divisor));
      unknowns_.push_back({old.symbol, lo, hi, old.value / divisor});
      if (!substitute(zero, symbol, count * divisor + rest).is(0)) continue;
      replace(symbol, count * divisor + rest);
      return true;
    }
  }
  return false;
}

void Solution::solve_for_term(Expr zero) {
  if (!is_early(zero)) return;
  const std::vector<sym::ScaledExpr> terms = sym::expand(zero).terms;
  for (auto term = terms.rbegin(); term != terms.rend(); ++term) {
    const Expr value = term->expr - zero * term->coefficient;
    if (std::abs(term->coefficient) != 1 || mentions(value, term->expr)) continue;
    return replace(term->expr, value);
  }
}

void Solution::tighten(Expr nonnegative) {
  const sym::Polynomial whole = sym::expand(nonnegative);
  if (whole.terms.size() != 1) return;
  const auto [factor, term] = whole.terms[0];
  const int64_t limit = sym::floor_div(whole.constant, std::abs(factor));
  if (term->kind == Kind::kVar) {
    Unknown& unknown = unknowns_[term->value];
    if (factor > 0) unknown.lo = std::max(unknown.lo, -limit);
    if (factor < 0) unknown.hi = std::min(unknown.hi, limit);
  } else if (term->kind == Kind::kFloorDiv && term->operand(1).constant()) {
    const Expr dividend = term->operand(0);
    const int64_t divisor = term->operand(1)->value;
    tighten(factor > 0 ? dividend + limit * divisor : -dividend + ((limit + 1) * divisor - 1));
  }
}

void Solution::limit_tensors(std::span<const Trace* const> traces) {
  std::unordered_map<const sym::Node*, Expr> ends;
  for (size_t k = 0; k < traces.size(); ++k) {
    for (const Version& version : traces[k]->versions) {
      const Expr end = version.layout.end();
      if (!end.constant() && !ends.contains(end.operator->()) &&
          &version - traces[k]->versions.data() < traces[k]->phases.back().versions_end)
        ends[end.operator->()] = reduce(transplant(end, symbols_.context(), merged_[k]));
    }
  }
  const auto largest = [&](Expr symbol, int64_t room) {
    const Unknown& unknown = unknowns_[symbol->value];
    return unknown.symbol.is_size ? std::min(unknown.hi, symbol->hint * room) : symbol->hint;
  };
  const auto fits = [&](int64_t room) {
    return std::ranges::all_of(ends, [&](const auto& end) {
      return sym::evaluate(end.second, [&](Expr e) { return largest(e, room); }) <= kLargestInteger;
    });
  };
  if (!fits(kLeastRoom)) return;
  int64_t room = kLeastRoom;
  while (room < kLargestInteger && fits(room * 2)) room *= 2;
  for (const Expr symbol : symbols_.context().sizes()) {
    if (unknowns_[symbol->value].symbol.is_size)
      unknowns_[symbol->value].hi = largest(symbol, room);
  }
}

void Solution::make_sizes() {
  const Exprs all = symbols_.context().sizes();
  sizes_.resize(all.size());
  for (const bool wants_early : {true, false}) {
    for (const Expr e : all) {
      const auto& [symbol, lo, hi, value] = unknowns_[e->value];
      const bool is_replaced = replacements_.contains(e.operator->());
      if (symbol.is_early != wants_early || (is_replaced && (wants_early || symbol.is_size)))
        continue;
      const Expr size = sizes_[e->value] = context_->new_size(lo, hi, e->hint);
      if (!wants_early) continue;
      arguments_.push_back(size);
      domain_.numbers.push_back(value);
      if (hi == sym::kInfinity) continue;
      domain_.conditions.push_back(at_most(value.context().constant(lo), value));
      domain_.conditions.push_back(at_most(value, value.context().constant(hi)));
    }
  }
  for (const Expr e : all) {
    const Symbol& symbol = unknowns_[e->value].symbol;
    if (symbol.is_early || symbol.is_size) continue;
    if (symbol.source == Source::kArithmetic) {
      computations.push_back(
          {symbol.op, to_program(symbol.left), to_program(symbol.right), sizes_[e->value]});
    }
    conditions.push_back(equal(sizes_[e->value], to_program(e)));
  }
  for (const auto& [relation, e] : symbols_.conditions()) {
    if (!is_early(e)) conditions.push_back({relation, to_program(e)});
  }
  std::erase_if(conditions, [](const Condition& condition) { return condition.is_certain(); });
}

Expr Solution::to_program(Expr e) { return transplant(reduce(e), *context_, sizes_); }

Expr Solution::translate(int trace, Expr e) {
  if (e.constant()) return context_->constant(e->value);
  Expr& known = translated_[e.operator->()];
  if (!known) known = to_program(transplant(e, symbols_.context(), merged_[trace]));
  return known;
}

void Solution::require(const Condition& condition) {
  domain_.conditions.push_back(
      {condition.relation, transplant(condition.expr, *domain_.context, domain_.numbers)});
}

bool Solution::is_given(Expr e) const {
  bool is_given = true;
  for_each_symbol(e, [&](Expr size) { is_given &= size->value < std::ssize(arguments_); });
  return is_given;
}

}  // namespace kiln::capture
