#include "capture/domain.h"

#include <algorithm>

#include "runtime/host.h"

namespace kiln::capture {
namespace {

bool all_hold(const std::vector<Condition>& conditions, Extents values) {
  return std::ranges::all_of(conditions, [&](const Condition& condition) {
    return condition.holds_for(evaluate(condition.expr, values));
  });
}

}  // namespace

Domain::Domain(const Symbols& symbols)
    : context_(symbols.shared_context()), symbols_(symbols.all()), given_(symbols.given()) {
  std::ranges::copy_if(symbols.conditions(), std::back_inserter(conditions_),
                       [&](const Condition& own) { return symbols.is_early(own.expr); });
}

void Domain::add_program_condition(const Condition& condition,
                                   std::shared_ptr<sym::Context> context) {
  program_context_ = std::move(context);
  program_conditions_.push_back(condition);
}

std::optional<std::vector<int64_t>> Domain::admit(std::span<const int64_t> given) const {
  if (given.size() != given_.size()) return std::nullopt;
  std::vector<int64_t> values(symbols_.size());
  for (size_t k = 0; k < given.size(); ++k) {
    const Expr e = given_[k];
    if (e->kind != sym::Kind::kVar) continue;
    if ((given[k] < e->lo && e->lo > -sym::kInfinity) || given[k] > e->hi) return std::nullopt;
    values[e->value] = given[k];
  }
  for (size_t k = 0; k < given.size(); ++k) {
    if (evaluate(given_[k], values) != given[k]) return std::nullopt;
  }
  for (size_t k = 0; k < symbols_.size(); ++k) {
    const Symbol& symbol = symbols_[k];
    if (!symbol.is_early || symbol.source != Symbol::Source::kArithmetic) continue;
    const auto value =
        compute(symbol.op, evaluate(symbol.left, values), evaluate(symbol.right, values));
    if (!value) return std::nullopt;
    values[k] = *value;
  }
  if (!all_hold(conditions_, values)) return std::nullopt;
  std::vector<int64_t> numbers;
  numbers.reserve(arguments_.size());
  for (const Expr e : arguments_) numbers.push_back(evaluate(e, values));
  return all_hold(program_conditions_, numbers) ? std::optional(std::move(numbers)) : std::nullopt;
}

bool Domain::admits_example_of(const Domain& other) const {
  std::vector<int64_t> example;
  example.reserve(other.given_.size());
  for (const Expr e : other.given_) example.push_back(e->hint);
  return admit(example).has_value();
}

}  // namespace kiln::capture
