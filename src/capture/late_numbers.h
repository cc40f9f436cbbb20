// Adds a program's arithmetic and its checks, each as soon as steps have bound the sizes in it.
#pragma once

#include "aten/importer.h"
#include "capture/solution.h"

namespace kiln::capture {

class LateNumbers {
 public:
  LateNumbers(Solution& solution, aten::Importer& importer);

  // After the step that binds the sizes in `e`.
  void note_bound(Expr e);
  // Has it checked before the call, or else at this point of the program.
  void assume(const Condition& condition);
  // In the order that they were bound.
  const Exprs& bound() const { return bound_; }

 private:
  struct Chore {
    Exprs needs;
    std::function<void()> run;
  };

  void run_or_wait(Chore chore);

  Solution& solution_;
  aten::Importer& importer_;
  Exprs bound_;
  std::set<int64_t> is_bound_;
  std::map<int64_t, std::vector<Chore>> waiting_;  // by a size that each needs
  std::set<std::pair<Condition::Relation, uint32_t>> assumed_;
};

}  // namespace kiln::capture
