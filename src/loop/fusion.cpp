// Each materialized value and each call starts as a task. In the graph's order, a new task joins
// those that it reads from, and then those that read the same memory, largest traffic first.
#include "loop/fusion.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "loop/axes.h"
#include "loop/column_sums.h"
#include "loop/expand.h"
#include "loop/finish.h"
#include "loop/group.h"
#include "loop/rewrites.h"
#include "loop/task_graph.h"

namespace kiln::loop {
namespace {

using ir::Node;
using ir::Prim;

// Joining a distant reader would keep one of the two results alive for the whole distance.
constexpr int kSiblingDistance = 64;
constexpr int kSiblingsTried = 4;
// Column sums are placed last, when all the rest of a backward pass follows each norm.
constexpr int kLongestSearch = 1 << 16;
// The priority of the host's work on numbers, which in its own place would cut a captured segment
// in two.
constexpr int kAtOnce = -1;

bool is_any(const Node* /*value*/) { return true; }

struct Task {
  const Node* node;
  std::optional<Kernel> kernel;
  std::optional<Group> group;  // held by leaders that can still fuse
  // Held instead by a leader that carries column sums: its kernel, with every store, and those
  // that finish the sums.
  std::vector<Kernel> carrying;
};

struct Candidate {
  int task;
  bool is_producer;
  int64_t bytes;
  auto rank() const { return std::tuple(is_producer, bytes, task); }
};

class Fusion {
 public:
  Fusion(const ir::Graph& graph, const TraitsByDevice& targets)
      : graph_(graph),
        targets_(targets),
        producer_(graph.size(), kNone),
        readers_(graph.size()),
        is_returned_(graph.size()),
        gate_(graph.context().sizes().size(), kNone) {}

  Schedule run() {
    for (const Node* result : graph_.nodes().back()->operands) is_returned_[result->id] = true;
    for (const auto& node : graph_.nodes()) {
      if (node->prim == Prim::kCall) {
        add_call(*node);
      } else if (node->prim == Prim::kResult) {
        producer_[node->id] = producer_[node->operands[0]->id];
        note_bound_sizes(*node);
      } else if (node->prim == Prim::kInput) {
        note_bound_sizes(*node);
      } else if (node->strides && node->prim != Prim::kEmpty) {
        add_kernel(*node);
      }
    }
    carry_all_column_sums();
    std::vector<std::vector<const Node*>> members(tasks_.size());
    for (int task = 0; task < std::ssize(tasks_); ++task)
      members[order_.leader(task)].push_back(tasks_[task].node);
    mark_light_tasks();
    for (const int task : order_.order()) {
      emit(task);
      schedule_.values.resize(schedule_.steps.size(), members[task]);
    }
    return std::move(schedule_);
  }

 private:
  // A size that no input gives comes from the first result that mentions it.
  void note_bound_sizes(const Node& node) {
    Exprs mentioned = node.shape;
    mentioned.insert(mentioned.end(), node.strides->begin(), node.strides->end());
    if (node.expr) mentioned.push_back(node.expr);
    for (const Expr e : mentioned) {
      if (e->kind == sym::Kind::kVar && known_sizes_.insert(e->value).second) {
        gate_[e->value] = producer_[node.id];
        has_gates_ |= node.prim == Prim::kResult;
      }
    }
  }

  template <typename Visitor>
  void for_each_late_size(Expr e, const Visitor& visitor) {
    if (!has_gates_ || !e) return;
    sym::visit(e, [&](Expr part) {
      const bool is_size = part->kind == sym::Kind::kVar && part->role == sym::Role::kSize;
      if (is_size && gate_[part->value] != kNone) visitor(gate_[part->value]);
    });
  }

  void wait_for_sizes(const Exprs& exprs, std::vector<int>& predecessors) {
    for (const Expr e : exprs)
      for_each_late_size(e, [&](int gate) { predecessors.push_back(gate); });
  }

  void read(const Node* value, std::vector<int>& predecessors) {
    std::vector<int>& readers = readers_[value->id];
    const int task = static_cast<int>(tasks_.size());
    if (!readers.empty() && readers.back() == task) return;
    readers.push_back(task);
    if (producer_[value->id] != kNone) predecessors.push_back(producer_[value->id]);
  }

  // Adds edges from all tasks so far, through those that the last such barrier did not cover.
  void wait_for_all(std::vector<int>& predecessors) {
    for (int task = last_barrier_; task < std::ssize(tasks_); ++task) predecessors.push_back(task);
    last_barrier_ = static_cast<int>(tasks_.size());
  }

  void add_call(const Node& node) {
    const int task = static_cast<int>(tasks_.size());
    std::vector<int> predecessors;
    for (const Node* operand : node.operands) read(operand, predecessors);
    Exprs scalars;
    for_each_leaf(node.call->arguments, [&](const Argument& argument) {
      scalars.push_back(argument.expr);
      if (!argument.layout) return;
      wait_for_sizes(argument.layout->sizes, predecessors);
      wait_for_sizes({argument.layout->offset}, predecessors);
    });
    wait_for_sizes(scalars, predecessors);
    if (node.call->has_effect) {
      if (last_effect_ != kNone) predecessors.push_back(last_effect_);
      last_effect_ = task;
      // It may be an assertion that later uses of these sizes rely on.
      for (const Expr e : scalars) for_each_late_size(e, [&](int& gate) { gate = task; });
    }
    if (node.call->mutates) wait_for_all(predecessors);
    if (last_check_ != kNone) predecessors.push_back(last_check_);
    if (node.call->checks) last_check_ = task;
    const auto is_on_host = [](const Node* operand) { return operand->device.is_host(); };
    const bool is_host_chore = builtin::serves(*node.call) && !node.call->writes_out &&
                               std::ranges::all_of(node.operands, is_on_host);
    producer_[node.id] = order_.add(predecessors, is_host_chore ? kAtOnce : node.id);
    if (node.call->has_effect || node.call->mutates) order_.set_barrier(task);
    tasks_.push_back({&node});
  }

  void add_kernel(const Node& node) {
    const TargetTraits& target = targets_.at(node.device);
    if (node.prim != Prim::kScatter && element_count(&node).is(0)) return;
    Kernel kernel = expand(node, target);
    normalize_axes(kernel, target);

    std::vector<int> predecessors;
    std::vector<Candidate> candidates;
    for (const Instruction& instruction : kernel.body) {
      if (has_gates_) wait_for_sizes({instruction.expr}, predecessors);
      if (instruction.code != Code::kLoad) continue;
      note_candidates(*instruction.buffer, candidates);
      read(instruction.buffer, predecessors);
    }
    for (const Axis& axis : kernel.axes) wait_for_sizes({axis.extent}, predecessors);
    wait_for_sizes(node.shape, predecessors);
    if (node.prim == Prim::kScatter) read(node.operands[0], predecessors);
    if (node.prim == Prim::kWrite) wait_for_readers(*node.operands[0], predecessors);
    if (last_check_ != kNone) predecessors.push_back(last_check_);

    const int task = producer_[node.id] = order_.add(predecessors, priority(node, predecessors));
    Task& added = tasks_.emplace_back(&node, std::move(kernel));
    if (node.prim == Prim::kScatter || node.prim == Prim::kScan) return;
    added.group.emplace(*added.kernel, task);
    std::ranges::sort(candidates, std::greater(), &Candidate::rank);
    int tried = kNone;
    for (const Candidate& candidate : candidates) {
      if (candidate.task != tried) try_to_join(order_.leader(candidate.task), order_.leader(task));
      tried = candidate.task;
    }
  }

  void wait_for_readers(const Node& input, std::vector<int>& predecessors) {
    const std::vector<int>& readers = readers_[input.id];
    predecessors.insert(predecessors.end(), readers.begin(), readers.end());
    // What such a call returned may be a view of the input, with readers of its own.
    const auto may_alias = [&](int task) {
      const Call* call = tasks_[task].node->call.get();
      return call != nullptr && !call->borrows;
    };
    if (std::ranges::any_of(readers, may_alias)) wait_for_all(predecessors);
  }

  // The copies that make results stand at the graph's end, but free their sources if run early.
  int priority(const Node& node, const std::vector<int>& predecessors) const {
    if (targets_.size() > 1 && node.device.is_host() && node.shape.empty()) return kAtOnce;
    if (node.prim != Prim::kCopy || !is_returned_[node.id] || predecessors.empty()) return node.id;
    return tasks_[std::ranges::max(predecessors)].node->id;
  }

  void note_candidates(const Node& source, std::vector<Candidate>& candidates) const {
    const int64_t bytes = element_count(&source)->hint * bytes_of(source.dtype);
    if (producer_[source.id] != kNone) candidates.push_back({producer_[source.id], true, bytes});
    const int task = static_cast<int>(tasks_.size());
    for (const int other :
         readers_[source.id] | std::views::reverse | std::views::take(kSiblingsTried)) {
      if (other != task && task - other <= kSiblingDistance)
        candidates.push_back({other, false, bytes});
    }
  }

  void try_to_join(int earlier, int later) {
    std::optional<Group>& first = tasks_[earlier].group;
    std::optional<Group>& second = tasks_[later].group;
    if (earlier == later || !first || !second) return;
    auto joined = Group::join(*first, *second, targets_.at(tasks_[later].node->device));
    if (!joined || !order_.can_merge(earlier, later)) return;
    order_.merge(earlier, later);
    first = std::move(joined);
    second.reset();
  }

  // Light kernels can share a launch, if they stand side by side.
  void mark_light_tasks() {
    std::vector<int64_t> result_bytes(tasks_.size());
    std::vector<bool> is_heavy(tasks_.size());
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      const auto& [node, kernel, group, carrying] = tasks_[task];
      const int leader = order_.leader(task);
      const auto is_light = targets_.at(node->device).is_light;
      if (!kernel || is_light == nullptr || !carrying.empty() || !is_light(*kernel)) {
        is_heavy[leader] = true;
      } else if (node->prim != Prim::kWrite && node->prim != Prim::kScatter) {
        result_bytes[leader] += element_count(node)->hint * bytes_of(node->dtype);
      }
    }
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      if (order_.leader(task) == task && !is_heavy[task])
        order_.set_light(task, result_bytes[task]);
    }
  }

  NewBuffer new_buffer_beside(const Node& value) {
    return [this, &value](DType dtype, Expr elements) {
      return schedule_.add_partial_result(*value.graph, dtype, value.device, elements);
    };
  }

  void try_to_carry(int rows, int columns, const Kernel& summing) {
    Task& host = tasks_[rows];
    const bool has_rows = !host.carrying.empty() || (host.group && host.group->reduces());
    if (rows == columns || !has_rows) return;
    const TargetTraits& target = targets_.at(summing.device);
    std::vector<Kernel> kernels =
        host.group ? std::vector{host.group->assemble(is_any, target)} : host.carrying;
    if (!carry_column_sums(kernels, summing, target, new_buffer_beside(*host.node)) ||
        !order_.can_merge(rows, columns, kLongestSearch))
      return;
    order_.merge(rows, columns);
    host.carrying = std::move(kernels);
    host.group.reset();
    tasks_[columns].group.reset();
  }

  bool multiplies(int leader) const {
    const Task& task = tasks_[leader];
    return task.group ? task.group->is_product()
                      : !task.carrying.empty() && task.carrying[0].is_product();
  }

  void carry_all_column_sums() {
    for (int columns = 0; columns < std::ssize(tasks_); ++columns) {
      const std::optional<Group>& group = tasks_[columns].group;
      const TargetTraits& target = targets_.at(tasks_[columns].node->device);
      if (!group || !group->reduces_columns() || target.column_sum_parts == nullptr) continue;
      const Kernel summing = group->assemble(is_any, target);
      std::set<int> neighbours;
      for (const Instruction& access : summing.body) {
        if (!access.is_access() || !access.expr.uses(summing.axes.back().variable)) continue;
        const int id = access.buffer->id;
        if (producer_[id] != kNone) neighbours.insert(order_.leader(producer_[id]));
        for (const int reader :
             readers_[id] | std::views::reverse | std::views::take(2 * kSiblingsTried))
          neighbours.insert(order_.leader(reader));
      }
      // A product comes last, since it has the fewest registers and loads to spare.
      for (const bool is_product : {false, true}) {
        for (const int rows : neighbours) {
          if (group && std::abs(rows - columns) <= kSiblingDistance &&
              multiplies(rows) == is_product)
            try_to_carry(rows, columns, summing);
        }
      }
    }
  }

  void emit(int leader) {
    Task& task = tasks_[leader];
    const auto is_read = [&](const Node* value) {
      return std::ranges::any_of(readers_[value->id],
                                 [&](int reader) { return order_.leader(reader) != leader; });
    };
    const auto is_needed = [&](const Node* value) {
      return value->is_external() || is_returned_[value->id] || is_read(value);
    };
    if (task.group) {
      const TargetTraits& target = targets_.at(task.node->device);
      for (Kernel& kernel :
           finish(set_unread_aside(task.group->assemble(is_needed, target), is_read),
                  !task.group->needs_whole_rows(), target, new_buffer_beside(*task.node)))
        schedule_.steps.emplace_back(std::move(kernel));
    } else if (!task.carrying.empty()) {
      for (const Kernel& kernel : task.carrying)
        schedule_.steps.emplace_back(finish_carrying(kernel, is_needed));
    } else if (task.kernel) {
      schedule_.steps.emplace_back(std::move(*task.kernel));
    } else {
      schedule_.steps.emplace_back(task.node);
    }
  }

  const ir::Graph& graph_;
  const TraitsByDevice& targets_;
  std::deque<Task> tasks_;
  TaskGraph order_;
  Schedule schedule_;

  // By node.
  std::vector<int> producer_;
  std::vector<std::vector<int>> readers_;
  std::vector<bool> is_returned_;

  // By size: the call after which it may be used.
  std::vector<int> gate_;
  std::unordered_set<int64_t> known_sizes_;
  bool has_gates_ = false;

  int last_effect_ = kNone;
  int last_check_ = kNone;
  int last_barrier_ = 0;
};

}  // namespace

Schedule fuse(const ir::Graph& graph, const TraitsByDevice& targets) {
  return Fusion(graph, targets).run();
}

}  // namespace kiln::loop
