// The calls that a trace, or a program made from it, holds for.
#pragma once

#include "capture/symbols.h"

namespace kiln::capture {

class Domain {
 public:
  // By the conditions so far that need no step to have run.
  explicit Domain(const Symbols& symbols);

  void add_condition(const Condition& condition) { conditions_.push_back(condition); }
  // The program takes these numbers, which bind the first sizes of its own context.
  void set_arguments(Exprs arguments) { arguments_ = std::move(arguments); }
  // Over those first sizes.
  void add_program_condition(const Condition& condition, std::shared_ptr<sym::Context> context);

  // `given` are the values of Symbols::given. Returns the program's numbers if they are within.
  std::optional<std::vector<int64_t>> admit(std::span<const int64_t> given) const;
  // Whether the call that `other` was recorded from is within.
  bool admits_example_of(const Domain& other) const;

 private:
  std::shared_ptr<sym::Context> context_;
  std::vector<Symbol> symbols_;
  Exprs given_;
  std::vector<Condition> conditions_;
  Exprs arguments_;
  std::shared_ptr<sym::Context> program_context_;
  std::vector<Condition> program_conditions_;
};

}  // namespace kiln::capture
