// The dependences between tasks, kept free of cycles while tasks merge.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace kiln::loop {

class TaskGraph {
 public:
  // Tasks that are ready run in the order of their priorities, least first.
  int add(const std::vector<int>& predecessors, int priority);

  // The task that stands for `task` and all that it has merged with.
  int leader(int task);
  // Whether no third task has to run between two leaders. Says no once the search has followed
  // `budget` edges, which keeps fusion linear.
  bool can_merge(int a, int b, int budget = 512);
  // `a` stays the leader.
  void merge(int a, int b);

  // When a light leader is due, others that are ready come forward to stand beside it.
  void set_light(int task, int64_t result_bytes) { tasks_[task].light_bytes = result_bytes; }
  // Nothing comes forward past it.
  void set_barrier(int task) { tasks_[task].is_barrier = true; }

  // The leaders, in an order that they can run in.
  std::vector<int> order();

 private:
  struct Task {
    int leader;
    int priority;
    std::vector<int> predecessors;
    std::vector<int> successors;
    int visit = 0;
    std::optional<int64_t> light_bytes;
    bool is_barrier = false;
  };

  class Ordering;

  bool may_reach_indirectly(int from, int to, int budget);

  std::vector<Task> tasks_;
  int search_ = 0;
};

}  // namespace kiln::loop
