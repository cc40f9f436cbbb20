// What must hold of some sizes.
#pragma once

#include "sym/expr.h"

namespace kiln::sym {

struct Condition {
  enum class Relation : uint8_t { kZero, kNonzero, kNonnegative };

  Relation relation;
  Expr expr;

  bool holds_for(int64_t value) const;
  bool holds() const { return holds_for(expr->hint); }
  // Whether it holds whatever the symbols stand for.
  bool is_certain() const;
  Condition negated() const;
};

}  // namespace kiln::sym

namespace kiln {
using sym::Condition;
}  // namespace kiln
