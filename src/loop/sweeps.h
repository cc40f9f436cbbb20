// When each instruction of a normalized kernel runs. A kernel passes over its row once for each
// level of dependence between reductions; what is the same for the whole row runs in between.
#pragma once

#include "loop/kernel.h"

namespace kiln::loop {

class Sweeps {
 public:
  explicit Sweeps(const Kernel& kernel);

  int count() const { return static_cast<int>(goals_.size()); }
  // The reductions, stores and checks that a sweep exists for. A kernel without reduced axes has
  // one sweep, over rows of one element.
  const std::vector<int>& goals(int sweep) const { return goals_[sweep]; }
  // The stores and checks that follow the last sweep.
  const std::vector<int>& row_goals() const { return row_goals_; }

  bool is_per_element(int id) const { return per_element_[id]; }
  bool depends_on(int id, int axis) const { return (axes_[id] >> axis & 1) != 0; }
  // Whether the kernel overwrites something that it reads.
  bool works_in_place() const { return works_in_place_; }

  // What `goals` need, in order, loads before stores. Reductions among the dependencies are taken
  // as done, and so is whatever `is_done` accepts.
  std::vector<int> needed(const std::vector<int>& goals,
                          const std::function<bool(int)>& is_done) const;

 private:
  const Kernel& kernel_;
  std::vector<std::vector<int>> dependencies_;
  std::vector<uint64_t> axes_;
  std::vector<bool> per_element_;
  std::vector<std::vector<int>> goals_;
  std::vector<int> row_goals_;
  bool works_in_place_ = false;
};

// How values change from one lane to the next, when `width` neighbours along an axis make a vector
// that starts at a multiple of `width`.
class Lanes {
 public:
  // With a width of 1, nothing varies.
  Lanes(const Kernel& kernel, int axis, int width);

  bool varies(int id) const { return varies_[id]; }
  // The constant step of an instruction's expression between lanes, or null.
  Expr step(int id) const { return steps_[id]; }
  bool is_contiguous(int id) const { return steps_[id] && steps_[id].is(1); }
  // Whether an access is contiguous, and starts at a multiple of the width in an aligned buffer.
  bool is_aligned(int id) const { return aligned_[id]; }

 private:
  std::vector<bool> varies_;
  std::vector<bool> aligned_;
  Exprs steps_;
};

}  // namespace kiln::loop
