#include "loop/task_graph.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"

namespace kiln::loop {
namespace {

// Of the results that exist before they are due.
constexpr int64_t kMostEarlyBytes = 4 << 20;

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

bool TaskGraph::may_reach_indirectly(int from, int to, int budget) {
  const auto is_either = [&](int task) { return leader(task) == from || leader(task) == to; };
  if (std::ranges::all_of(tasks_[to].predecessors, is_either)) return false;
  tasks_[from].visit = ++search_;
  std::vector<int> pending{from};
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

bool TaskGraph::can_merge(int a, int b, int budget) {
  return !may_reach_indirectly(a, b, budget) && !may_reach_indirectly(b, a, budget);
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

class TaskGraph::Ordering {
 public:
  explicit Ordering(TaskGraph& graph)
      : graph_(graph), tasks_(graph.tasks_), waiting_for_(tasks_.size()) {}

  std::vector<int> run() {
    std::vector<int> leaders;
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      if (graph_.leader(task) != task) continue;
      leaders.push_back(task);
      if (tasks_[task].is_barrier) barriers_.insert(task);
      for (const int successor : tasks_[task].successors) ++waiting_for_[graph_.leader(successor)];
    }
    for (const int task : leaders) {
      if (waiting_for_[task] == 0) make_ready(task);
    }
    while (!ready_.empty()) {
      const size_t before = result_.size();
      const Entry due = *ready_.begin();
      take(due);
      if (tasks_[due.second].light_bytes) bring_forward(due.first);
      for (size_t k = before; k < result_.size(); ++k) release_successors(result_[k]);
    }
    KILN_CHECK(result_.size() == leaders.size(), "fusion made a cycle");
    return std::move(result_);
  }

 private:
  using Entry = std::pair<int, int>;  // a priority and its task

  void make_ready(int task) {
    ready_.emplace(tasks_[task].priority, task);
    if (tasks_[task].light_bytes) light_.emplace(tasks_[task].priority, task);
  }

  void take(Entry entry) {
    ready_.erase(entry);
    light_.erase(entry);
    barriers_.erase(entry.second);
    result_.push_back(entry.second);
  }

  void bring_forward(int now) {
    for (; !early_.empty() && early_.begin()->first <= now; early_.erase(early_.begin()))
      early_bytes_ -= early_.begin()->second;
    while (!light_.empty()) {
      const auto [priority, task] = *light_.begin();
      const int64_t bytes = tasks_[task].light_bytes.value_or(0);
      if (early_bytes_ + bytes > kMostEarlyBytes ||
          (!barriers_.empty() && *barriers_.begin() < task))
        return;
      early_.emplace(priority, bytes);
      early_bytes_ += bytes;
      take({priority, task});
    }
  }

  void release_successors(int task) {
    for (const int successor : tasks_[task].successors) {
      const int next = graph_.leader(successor);
      if (--waiting_for_[next] == 0) make_ready(next);
    }
  }

  TaskGraph& graph_;
  const std::vector<Task>& tasks_;
  std::vector<int> waiting_for_;
  std::set<Entry> ready_;
  std::set<Entry> light_;
  std::set<int> barriers_;
  std::multimap<int, int64_t> early_;  // bytes, by the priority at which they are due
  int64_t early_bytes_ = 0;
  std::vector<int> result_;
};

std::vector<int> TaskGraph::order() { return Ordering(*this).run(); }

}  // namespace kiln::loop
