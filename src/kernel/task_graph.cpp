#include "kernel/task_graph.h"

#include <algorithm>
#include <queue>

#include "base/error.h"

namespace kiln::kernel {
namespace {

constexpr int kSearchBudget = 512;

}  // namespace

int TaskGraph::add(const std::vector<int>& predecessors, int priority) {
  const int task = static_cast<int>(tasks_.size());
  tasks_.push_back({task, priority, predecessors});
  for (const int other : predecessors) tasks_[leader(other)].successors.push_back(task);
  return task;
}

int TaskGraph::leader(int task) {
  while (tasks_[task].leader != task) {
    task = tasks_[task].leader = tasks_[tasks_[task].leader].leader;
  }
  return task;
}

bool TaskGraph::may_reach_indirectly(int from, int to) {
  const auto is_either = [&](int task) { return leader(task) == from || leader(task) == to; };
  if (std::ranges::all_of(tasks_[to].predecessors, is_either)) return false;
  tasks_[from].visit = ++search_;
  std::vector<int> pending{from};
  int budget = kSearchBudget;
  while (!pending.empty()) {
    const int task = pending.back();
    pending.pop_back();
    for (const int successor : tasks_[task].successors) {
      const int next = leader(successor);
      if (--budget < 0 || (next == to && task != from)) return true;
      if (next != to && tasks_[next].visit != search_) pending.push_back(next);
      tasks_[next].visit = search_;
    }
  }
  return false;
}

bool TaskGraph::can_merge(int a, int b) {
  return !may_reach_indirectly(a, b) && !may_reach_indirectly(b, a);
}

void TaskGraph::merge(int a, int b) {
  tasks_[b].leader = a;
  tasks_[a].priority = std::min(tasks_[a].priority, tasks_[b].priority);
  for (const auto edges : {&Task::predecessors, &Task::successors}) {
    std::vector<int>& kept = tasks_[a].*edges;
    kept.insert(kept.end(), (tasks_[b].*edges).begin(), (tasks_[b].*edges).end());
    std::erase_if(kept, [&](int task) { return leader(task) == a; });
  }
}

std::vector<int> TaskGraph::order() {
  std::vector<int> waiting_for(tasks_.size());
  std::vector<int> leaders;
  for (int task = 0; task < std::ssize(tasks_); ++task) {
    if (leader(task) != task) continue;
    leaders.push_back(task);
    for (const int successor : tasks_[task].successors) ++waiting_for[leader(successor)];
  }
  using Entry = std::pair<int, int>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> ready;
  for (const int task : leaders) {
    if (waiting_for[task] == 0) ready.emplace(tasks_[task].priority, task);
  }
  std::vector<int> result;
  while (!ready.empty()) {
    result.push_back(ready.top().second);
    ready.pop();
    for (const int successor : tasks_[result.back()].successors) {
      const int next = leader(successor);
      if (--waiting_for[next] == 0) ready.emplace(tasks_[next].priority, next);
    }
  }
  KILN_CHECK(result.size() == leaders.size(), "fusion made a cycle");
  return result;
}

}  // namespace kiln::kernel
