#include "runtime/domain.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/host.h"
#include "sym/text.h"

namespace kiln {

std::optional<std::vector<int64_t>> Domain::admit(std::span<const int64_t> values) const {
  if (values.size() != given.size()) return std::nullopt;
  std::vector<int64_t> symbols(context->sizes().size());
  for (size_t k = 0; k < values.size(); ++k) {
    const Expr e = given[k];
    if (e->kind != sym::Kind::kVar) continue;
    if ((values[k] < e->lo && e->lo > -sym::kInfinity) || values[k] > e->hi) return std::nullopt;
    symbols[e->value] = values[k];
  }
  const auto value_of = [&](Expr e) { return evaluate(e, symbols); };
  if (!std::ranges::equal(given, values, {}, value_of)) return std::nullopt;
  for (const auto& [op, left, right, result] : computations) {
    const auto value = compute(op, value_of(left), value_of(right));
    if (!value) return std::nullopt;
    symbols[result->value] = *value;
  }
  const auto holds = [&](const Condition& own) { return own.holds_for(value_of(own.expr)); };
  if (!std::ranges::all_of(conditions, holds)) return std::nullopt;
  std::vector<int64_t> results(numbers.size());
  std::ranges::transform(numbers, results.begin(), value_of);
  return results;
}

bool Domain::admits_example_of(const Domain& other) const {
  std::vector<int64_t> example;
  example.reserve(other.given.size());
  for (const Expr e : other.given) example.push_back(e->hint);
  return admit(example).has_value();
}

std::string print(const Domain& domain) {
  std::string text = cat(sym::print_sizes(*domain.context), "given [", join(domain.given), "]\n");
  for (const auto& [op, left, right, result] : domain.computations)
    text += cat("compute ", static_cast<int>(op), " [", result, ", ", left, ", ", right, "]\n");
  for (const Condition& condition : domain.conditions) text += cat("where ", condition, '\n');
  return text + cat("numbers [", join(domain.numbers), "]\n");
}

Domain parse_domain(Scanner& in) {
  Domain domain;
  const auto list = [&] {
    Exprs items;
    in.list("[", "]", [&] { items.push_back(sym::parse(in, *domain.context)); });
    return items;
  };
  sym::parse_sizes(in, *domain.context);
  in.expect("given");
  domain.given = list();
  while (in.accept("compute")) {
    const int64_t op = in.integer();
    const Exprs parts = list();
    if (op < 0 || op > static_cast<int>(Arithmetic::kMin) || parts.size() != 3 ||
        parts[0]->kind != sym::Kind::kVar)
      in.reject("this is no computation");
    domain.computations.push_back({static_cast<Arithmetic>(op), parts[1], parts[2], parts[0]});
  }
  while (in.accept("where")) domain.conditions.push_back(sym::parse_condition(in, *domain.context));
  in.expect("numbers");
  domain.numbers = list();
  return domain;
}

}  // namespace kiln
