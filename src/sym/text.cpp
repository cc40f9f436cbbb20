#include "sym/text.h"

#include <array>
#include <cctype>

#include "base/text.h"

namespace kiln::sym {
namespace {

// Building a sum takes time by the square of its length.
constexpr int kMostFactors = 2048;
constexpr std::string_view kRoleLetters = "sixale";
constexpr std::array<std::string_view, 3> kRelations{"== 0", "!= 0", ">= 0"};

struct Function {
  std::string_view name;
  Kind kind;
  Expr (*build)(Expr, Expr);
};

constexpr std::array<Function, 4> kFunctions{{
    {"div", Kind::kFloorDiv, operator/},
    {"mod", Kind::kMod, operator%},
    {"min", Kind::kMin, min},
    {"max", Kind::kMax, max},
}};

Expr parse_variable(Scanner& in, Context& context, const VariableLookup& variable) {
  const std::string_view name = in.word();
  const size_t letter = kRoleLetters.find(name[0]);
  int64_t number = -1;
  const char* end = name.data() + name.size();
  if (letter != std::string_view::npos &&
      std::from_chars(name.data() + 1, end, number).ptr == end && number >= 0) {
    const auto role = static_cast<Role>(letter);
    if (role == Role::kSize && number < std::ssize(context.sizes())) return context.sizes()[number];
    if (const Expr found = variable ? variable(role, number) : Expr()) return found;
  }
  in.reject(cat("unknown variable ", name));
}

Expr parse_factor(Scanner& in, Context& context, const VariableLookup& variable) {
  const Scanner::Nested nested(in);
  if (std::isdigit(in.peek()) != 0 || in.peek() == '-') return context.constant(in.integer());
  if (in.accept("(")) {
    const Expr inner = parse(in, context, variable);
    in.expect(")");
    return inner;
  }
  for (const Function& function : kFunctions) {
    if (!in.accept(function.name)) continue;
    Exprs operands;
    in.list("(", ")", [&] { operands.push_back(parse(in, context, variable)); });
    if (operands.size() != 2) in.reject(cat(function.name, " takes two operands"));
    return function.build(operands[0], operands[1]);
  }
  return parse_variable(in, context, variable);
}

}  // namespace

std::string print(Expr e, const std::function<std::string(Expr)>& special) {
  if (std::string text = special ? special(e) : ""; !text.empty()) return text;
  const auto operand = [&](const ScaledExpr& term) { return print(term.expr, special); };
  if (e->kind == Kind::kConst) return cat(e->value);
  if (e->kind == Kind::kVar) return cat(kRoleLetters[static_cast<int>(e->role)], e->value);
  if (e->kind == Kind::kProduct) return join(e->terms, "*", operand);
  for (const Function& function : kFunctions) {
    if (function.kind == e->kind)
      return cat(function.name, '(', join(e->terms, ", ", operand), ')');
  }
  std::string text = join(e->terms, " + ", [&](const ScaledExpr& term) {
    return term.coefficient == 1 ? operand(term) : cat(term.coefficient, '*', operand(term));
  });
  return e->value == 0 ? text : cat(text, " + ", e->value);
}

void append(std::string& out, Expr e) { out += print(e, {}); }

Expr parse(Scanner& in, Context& context, const VariableLookup& variable) {
  int factors = 0;
  const auto factor = [&] {
    if (++factors > kMostFactors) in.reject("the expression is too long");
    return parse_factor(in, context, variable);
  };
  const auto product = [&] {
    Expr value = factor();
    while (in.accept("*")) value = value * factor();
    return value;
  };
  Expr total = product();
  while (in.accept("+")) total = total + product();
  return total;
}

void append(std::string& out, const Condition& condition) {
  out += cat(condition.expr, ' ', kRelations[static_cast<int>(condition.relation)]);
}

Condition parse_condition(Scanner& in, Context& context) {
  const Expr e = parse(in, context);
  for (size_t k = 0; k < kRelations.size(); ++k) {
    if (in.accept(kRelations[k])) return {static_cast<Condition::Relation>(k), e};
  }
  in.reject("expected a comparison with 0");
}

std::string print_sizes(const Context& context) {
  std::string text;
  for (const Expr size : context.sizes()) {
    text += cat("size ", size, " from ", size->lo, " to ", size->hi, " hint ", size->hint, '\n');
  }
  return text;
}

void parse_sizes(Scanner& in, Context& context) {
  while (in.accept("size")) {
    in.expect(cat('s', context.sizes().size()));
    const int64_t lo = in.integer_after("from");
    const int64_t hi = in.integer_after("to");
    if (lo > hi) in.reject("empty range");
    context.new_size(lo, hi, in.integer_after("hint"));
  }
}

}  // namespace kiln::sym
