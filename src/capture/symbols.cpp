#include "capture/symbols.h"

#include <algorithm>

namespace kiln::capture {

using Relation = Condition::Relation;

Expr Symbols::add(const Symbol& symbol, int64_t lo, int64_t hi, int64_t value) {
  if ((value < lo && lo > -sym::kInfinity) || value > hi) return context_->constant(value);
  all_.push_back(symbol);
  return context_->new_size(lo, hi, value);
}

Expr Symbols::new_size(Symbol::Source source, int64_t value) {
  const bool is_any = holds_for_any_data_ && source == Symbol::Source::kStep;
  if (is_any && value < 2) refuse_small_size();
  return add({source, source == Symbol::Source::kCaller, true}, is_any ? 0 : 2, kLargestInteger,
             value);
}

Expr Symbols::new_integer(Symbol::Source source, int64_t value) {
  return add({source, source == Symbol::Source::kCaller}, -kLargestInteger, kLargestInteger, value);
}

Expr Symbols::new_float(Symbol::Source source, int64_t bits) {
  return add({source, source == Symbol::Source::kCaller}, -sym::kInfinity, sym::kInfinity, bits);
}

Expr Symbols::compute(Arithmetic op, Expr left, Expr right) {
  const auto value = kiln::compute(op, left->hint, right->hint);
  if (!value) return {};
  left = known(left);
  right = known(right);
  if (left.constant() && right.constant()) return context_->constant(*value);
  Expr& result = computed_[{op, left->id, right->id}];
  if (!result) {
    all_.push_back(
        {Symbol::Source::kArithmetic, is_early(left) && is_early(right), false, op, left, right});
    const int64_t limit = gives_float(op) ? sym::kInfinity : int64_t{1} << 53;
    result = context_->new_size(-limit, limit, *value);
  }
  return result;
}

void Symbols::refuse(const std::string& why) {
  if (refusal_.empty()) refusal_ = why;
  throw Refusal(why);
}

void Symbols::refuse_small_size() {
  needs_larger_example_ = true;
  refuse("a size from data is below 2 for the example, which shows only a special case");
}

bool Symbols::follows_from_conditions(Expr nonnegative) const {
  return is_nonnegative(nonnegative) ||
         std::ranges::any_of(conditions_, [&](const Condition& known) {
           const bool is_equality = known.relation == Relation::kZero;
           return known.relation != Relation::kNonzero && !is_early(known.expr) &&
                  (is_nonnegative(nonnegative - known.expr) ||
                   (is_equality && is_nonnegative(nonnegative + known.expr)));
         });
}

bool Symbols::is_open(const Condition& condition) const {
  if (!holds_for_any_data_) return false;
  const auto [relation, expr] = condition.holds() ? condition : condition.negated();
  const Expr e = known(expr);
  if (is_early(e) || decided_.contains({relation, e->id})) return false;
  if (relation == Relation::kNonzero) return !follows_from_conditions((e->hint > 0 ? e : -e) - 1);
  return !follows_from_conditions(e) ||
         (relation == Relation::kZero && !follows_from_conditions(-e));
}

bool Symbols::decide(Condition condition) {
  if (is_open(condition)) refuse("it decides by a size or a number that comes from data");
  return require(condition);
}

bool Symbols::require(Condition condition) {
  const bool holds = condition.holds();
  condition.expr = known(condition.expr);
  if (condition.expr.constant()) return holds;
  if (!holds) condition = condition.negated();
  add_condition(condition);
  // Slices compare both ways, where others ask whether two sizes are equal.
  if (condition.relation == Relation::kNonnegative && condition.expr->hint == 0 &&
      decided_.contains({condition.relation, (-condition.expr)->id}))
    require({Relation::kZero, condition.expr});
  if (condition.relation == Relation::kZero) note_pin(condition.expr);
  return holds;
}

void Symbols::add_condition(const Condition& condition) {
  if (decided_.emplace(condition.relation, condition.expr->id).second && !condition.is_certain())
    conditions_.push_back(condition);
}

// Only an expression that is linear in one symbol leaves that a single value.
void Symbols::note_pin(Expr zero) {
  if (zero->kind == sym::Kind::kSum && zero->terms.size() == 1) zero = zero->operand(0);
  if (zero->kind == sym::Kind::kVar) pinned_.insert(zero->value);
}

int64_t Symbols::pin(Expr e) {
  if (!e.constant()) decide(equal(e, context_->constant(e->hint)));
  return e->hint;
}

Expr Symbols::known(Expr e) const {
  if (pinned_.empty()) return e;
  return sym::substitute(e, [&](Expr symbol) {
    return pinned_.contains(symbol->value) ? context_->constant(symbol->hint) : Expr();
  });
}

Expr Symbols::settle_size(Expr size) {
  if (size.constant()) return size;
  if (is_open(less(size, context_->constant(2)))) {
    if (size->hint < 2) refuse_small_size();
    require(at_most(context_->constant(0), size));
    return known(size);
  }
  if (size->hint < 2) {
    if (is_open(equal(size, context_->constant(size->hint)))) refuse_small_size();
    return context_->constant(pin(size));
  }
  decide(at_most(context_->constant(2), size));
  return known(size);
}

bool Symbols::is_early(Expr e) const {
  bool is_early = true;
  for_each_symbol(e, [&](Expr symbol) { is_early &= all_[symbol->value].is_early; });
  return is_early;
}

Domain Symbols::domain() const {
  Domain own{context_, given_};
  for (size_t k = 0; k < all_.size(); ++k) {
    const Symbol& symbol = all_[k];
    if (symbol.is_early && symbol.source == Symbol::Source::kArithmetic)
      own.computations.push_back({symbol.op, symbol.left, symbol.right, context_->sizes()[k]});
  }
  std::ranges::copy_if(conditions_, std::back_inserter(own.conditions),
                       [&](const Condition& condition) { return is_early(condition.expr); });
  return own;
}

}  // namespace kiln::capture
