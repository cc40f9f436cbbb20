// The calls that a trace or a program holds for, and the numbers that it takes in each.
#pragma once

#include "base/scanner.h"
#include "runtime/arithmetic.h"
#include "sym/condition.h"

namespace kiln {

struct Computation {
  Arithmetic op;
  Expr left;
  Expr right;
  Expr result;  // a symbol
};

struct Domain {
  std::shared_ptr<sym::Context> context = std::make_shared<sym::Context>();
  // What the caller's values must be. Each that is a symbol binds it.
  Exprs given;
  std::vector<Computation> computations;
  std::vector<Condition> conditions;
  Exprs numbers;

  // Gives the `numbers`, if these values for `given` are within.
  std::optional<std::vector<int64_t>> admit(std::span<const int64_t> values) const;
  // Whether the call that `other` was recorded from is within.
  bool admits_example_of(const Domain& other) const;
};

std::string print(const Domain& domain);
Domain parse_domain(Scanner& in);

}  // namespace kiln
