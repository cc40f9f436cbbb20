#include "capture/late_numbers.h"

#include <utility>

namespace kiln::capture {

LateNumbers::LateNumbers(Solution& solution, aten::Importer& importer)
    : solution_(solution), importer_(importer) {
  for (const Expr size : solution.arguments()) note_bound(size);
  for (const Computation& own : solution.computations) {
    run_or_wait({{own.left, own.right}, [this, own] {
                   importer_.add_arithmetic(own.op, own.left, own.right, own.result);
                   note_bound(own.result);
                 }});
  }
  for (const Condition& condition : solution.conditions)
    run_or_wait({{condition.expr}, [this, condition] { assume(condition); }});
}

void LateNumbers::run_or_wait(Chore chore) {
  Expr missing;
  for (const Expr e : chore.needs) {
    for_each_symbol(e, [&](Expr size) {
      if (!is_bound_.contains(size->value)) missing = size;
    });
  }
  missing ? waiting_[missing->value].push_back(std::move(chore)) : chore.run();
}

void LateNumbers::note_bound(Expr e) {
  for_each_symbol(e, [&](Expr size) {
    if (!is_bound_.insert(size->value).second) return;
    bound_.push_back(size);
    for (Chore& chore : std::exchange(waiting_[size->value], {})) run_or_wait(std::move(chore));
  });
}

void LateNumbers::assume(const Condition& condition) {
  const auto& [relation, e] = condition;
  if (condition.is_certain() || !assumed_.emplace(relation, e->id).second) return;
  if (solution_.is_given(e)) return solution_.require(condition);
  const Expr zero = e.context().constant(0);
  if (relation == Condition::Relation::kNonzero)
    return importer_.expect(sym::min(sym::max(e, -e), zero + 1), zero + 1);
  importer_.expect(relation == Condition::Relation::kZero ? e : sym::min(e, zero), zero);
}

}  // namespace kiln::capture
