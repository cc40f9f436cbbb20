// Turns the symbols of traces into a program's sizes.
//
// Lowerings compare sizes by identity, so each equality that a trace holds for is solved, and its
// other conditions become bounds where they can.
#pragma once

#include <unordered_map>

#include "capture/trace.h"

namespace kiln::capture {

class Solution {
 public:
  // The traces must have the same forward phase. The sizes are the first of `context`. With
  // `limits_tensors`, they are bounded so that 32 bits can index each tensor.
  Solution(std::span<const Trace* const> traces, std::shared_ptr<sym::Context> context,
           bool limits_tensors);

  // For an expression of that trace.
  Expr translate(int trace, Expr e);
  // The size that a step binds for a symbol of that trace. It may have to equal something else.
  Expr own_size(int trace, Expr symbol) { return sizes_[merged_[trace][symbol->value]->value]; }

  // The sizes that the caller gives, which are the program's first arguments.
  const Exprs& arguments() const { return arguments_; }
  bool is_given(Expr e) const;
  // Narrows the domain by a condition on those.
  void require(const Condition& condition);
  Domain& domain() { return domain_; }

  // What is left for the program to do, once steps have bound the sizes in it.
  std::vector<Computation> computations;
  std::vector<Condition> conditions;

 private:
  struct Unknown {
    Symbol symbol;
    int64_t lo;
    int64_t hi;
    Expr value;  // in terms of the merged symbols
  };

  void merge(const Trace& trace);
  Expr reduce(Expr e);
  Expr to_program(Expr e);
  bool is_early(Expr e) const;
  void replace(Expr old, Expr value);
  bool solve_for_symbol(Expr zero);
  bool solve_by_multiple(Expr zero);
  void solve_for_term(Expr zero);
  void tighten(Expr nonnegative);
  void limit_tensors(std::span<const Trace* const> traces);
  void make_sizes();

  std::shared_ptr<sym::Context> context_;
  Symbols symbols_;
  std::vector<Exprs> merged_;  // by trace and symbol
  std::vector<Unknown> unknowns_;
  std::unordered_map<const sym::Node*, Expr> replacements_;
  std::unordered_map<const sym::Node*, Expr> translated_;
  Exprs sizes_;  // by unknown
  Exprs arguments_;
  Domain domain_;
};

}  // namespace kiln::capture
