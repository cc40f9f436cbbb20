#include "sym/condition.h"

namespace kiln::sym {

bool Condition::holds_for(int64_t value) const {
  return relation == Relation::kNonnegative ? value >= 0
                                            : (value == 0) == (relation == Relation::kZero);
}

bool Condition::is_certain() const {
  if (expr.constant()) return holds();
  if (relation == Relation::kNonnegative) return is_nonnegative(expr);
  return relation == Relation::kNonzero && is_nonnegative((expr->hint > 0 ? expr : -expr) - 1);
}

Condition Condition::negated() const {
  if (relation == Relation::kNonnegative) return {relation, -expr - 1};
  return {relation == Relation::kZero ? Relation::kNonzero : Relation::kZero, expr};
}

}  // namespace kiln::sym
