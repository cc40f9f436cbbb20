// The sizes and numbers that vary between the calls of one trace, and what must hold of them.
//
// A symbol's hint is its value in the recorded call. A float's symbol stands for its bits.
#pragma once

#include <map>
#include <set>

#include "capture/refusal.h"
#include "runtime/domain.h"
#include "sym/layout.h"

namespace kiln::capture {

// Integers stay below this, so that the product of two cannot overflow.
inline constexpr int64_t kLargestInteger = (int64_t{1} << 31) - 1;

inline Condition equal(Expr a, Expr b) { return {Condition::Relation::kZero, a - b}; }
inline Condition at_most(Expr a, Expr b) { return {Condition::Relation::kNonnegative, b - a}; }
inline Condition less(Expr a, Expr b) { return at_most(a + 1, b); }

struct Symbol {
  enum class Source : uint8_t {
    kCaller,
    kStep,  // a size of a result, or a tensor's element
    kArithmetic,
  };

  Source source;
  // Whether its value follows from what the caller gives, before any step has run.
  bool is_early;
  bool is_size = false;
  Arithmetic op = Arithmetic::kAdd;
  Expr left;
  Expr right;
};

class Symbols {
 public:
  sym::Context& context() const { return *context_; }
  const std::shared_ptr<sym::Context>& shared_context() const { return context_; }
  // By the number of the variable.
  const std::vector<Symbol>& all() const { return all_; }
  const std::vector<Condition>& conditions() const { return conditions_; }
  // What the caller's numbers, sizes and strides must be, in the order that the guards give them.
  const Exprs& given() const { return given_; }

  // For a package, which has no eager to go back to. A size from data may then be 0 or 1, and any
  // decision that depends on data throws a Refusal.
  void hold_for_any_data() { holds_for_any_data_ = true; }
  bool holds_for_any_data() const { return holds_for_any_data_; }
  // Whether such a trace must not rely on the answer that the condition has in this call.
  bool is_open(const Condition& condition) const;
  // The first such Refusal, which the call may have caught.
  const std::string& refusal() const { return refusal_; }
  [[noreturn]] void refuse(const std::string& why);
  // Whether that was for a size from data that is below two in this call.
  bool needs_larger_example() const { return needs_larger_example_; }

  // A constant if the value is out of that range.
  Expr add(const Symbol& symbol, int64_t lo, int64_t hi, int64_t value);
  // Sizes 0 and 1 stay constants, since broadcasting and strides treat them apart.
  Expr new_size(Symbol::Source source, int64_t value);
  Expr new_integer(Symbol::Source source, int64_t value);
  Expr new_float(Symbol::Source source, int64_t bits);
  void add_given(Expr e) { given_.push_back(e); }
  // Null where Python might raise an error.
  Expr compute(Arithmetic op, Expr left, Expr right);

  // Whether it holds in this call. Later calls must give the same answer.
  bool decide(Condition condition);
  // The same where the call would raise an error otherwise, so that data may be held to it.
  bool require(Condition condition);
  void add_condition(const Condition& condition);
  // Holds it to its value in this call.
  int64_t pin(Expr e);
  size_t pinned_count() const { return pinned_.size(); }
  // With values for the symbols that are pinned.
  Expr known(Expr e) const;
  // Pins a size below two, and keeps any other from becoming one.
  Expr settle_size(Expr size);
  bool is_early(Expr e) const;
  // By the conditions so far that need no step to have run. It gives no numbers.
  Domain domain() const;

 private:
  void note_pin(Expr zero);
  bool follows_from_conditions(Expr nonnegative) const;
  [[noreturn]] void refuse_small_size();

  std::shared_ptr<sym::Context> context_ = std::make_shared<sym::Context>();
  std::vector<Symbol> all_;
  std::vector<Condition> conditions_;
  Exprs given_;
  std::set<std::pair<Condition::Relation, uint32_t>> decided_;
  std::set<int64_t> pinned_;
  std::map<std::tuple<Arithmetic, uint32_t, uint32_t>, Expr> computed_;
  bool holds_for_any_data_ = false;
  bool needs_larger_example_ = false;
  std::string refusal_;
};

// Calls `visitor` on each symbol in `e`.
template <typename Visitor>
void for_each_symbol(Expr e, const Visitor& visitor) {
  if (!e || !e.uses(sym::Role::kSize)) return;
  sym::visit(e, [&](Expr part) {
    if (part->kind == sym::Kind::kVar && part->role == sym::Role::kSize) visitor(part);
  });
}

}  // namespace kiln::capture
