// Kernels that will run as one, and the rule for when two such groups can join.
#pragma once

#include "loop/split.h"

namespace kiln::loop {

class Group {
 public:
  // `position` orders members: a producer's is less than its consumer's.
  Group(const Kernel& kernel, int position);

  // The two as one group, if their loops can be matched so that each element is read only by the
  // iteration that computes it.
  static std::optional<Group> join(const Group& first, const Group& second,
                                   const TargetTraits& target);

  // One kernel, which stores only the values that `is_needed` accepts.
  Kernel assemble(const std::function<bool(const ir::Node*)>& is_needed,
                  const TargetTraits& target) const;

  // Whether elements depend on a reduction of their own row, which therefore cannot be split.
  bool needs_whole_rows() const { return needs_whole_rows_ || is_product_; }
  bool is_product() const { return is_product_; }
  bool reduces() const;
  bool reduces_columns() const { return reduces() && !order_.along_memory && !needs_whole_rows(); }

 private:
  struct Loop {
    Expr extent;
    bool reduced;
  };

  struct Member {
    const Kernel* kernel;
    int position;
    std::vector<std::vector<int>> loops;  // for each of its axes, ours, outermost first
    bool per_row = false;
  };

  struct Access {
    const ir::Node* buffer;
    Expr offset;    // null unless the address is affine in the loops
    Exprs strides;  // for each loop
    bool writes;
    bool per_row;
  };

  class Matching;

  void split_loop(int which, Expr outer, Expr inner);
  Expr extent_product(bool reduced) const;

  std::vector<Loop> loops_;
  std::vector<Member> members_;
  std::vector<Access> accesses_;
  size_t instruction_count_;
  RowOrder order_;
  bool is_product_;
  bool has_checks_;
  bool needs_whole_rows_ = false;
};

}  // namespace kiln::loop
