#include <algorithm>
#include <unordered_set>

#include "plan/plan.h"

namespace kiln::plan {
namespace {

using ir::Node;
using ir::Prim;
using loop::Code;
using loop::Instruction;
using loop::Kernel;
using loop::storage_of;

class InPlace {
 public:
  InPlace(ir::Graph& graph, const loop::Schedule& schedule) : graph_(graph), schedule_(schedule) {
    for (size_t step = 0; step < schedule.steps.size(); ++step) {
      if (const auto* call = std::get_if<const Node*>(&schedule.steps[step])) {
        note_operands(**call, step);
        continue;
      }
      for (const Instruction& access : std::get<Kernel>(schedule.steps[step]).body) {
        if (access.is_access()) last_use_[storage_of(access.buffer)] = step;
      }
    }
    note_operands(*graph.nodes().back(), schedule.steps.size());
  }

  void run() {
    for (size_t step = 0; step < schedule_.steps.size(); ++step) {
      const auto* kernel = std::get_if<Kernel>(&schedule_.steps[step]);
      // A GPU's spare threads repeat the last element, and might check what has replaced it.
      if (kernel == nullptr || kernel->has(Code::kScan) ||
          std::ranges::any_of(kernel->body, &Instruction::is_check))
        continue;
      // A product's row is one element of its result.
      const bool is_product = kernel->is_product();
      for (const Instruction& store : kernel->body) {
        if (store.code == Code::kStore && (is_product || !store.per_row))
          place(*kernel, store, step);
      }
    }
  }

 private:
  void note_operands(const Node& user, size_t step) {
    for_each_leaf(user.call->arguments, [&](const Argument& argument) {
      if (argument.kind != Argument::Kind::kTensor) return;
      const Node* storage = storage_of(user.operands[argument.number]);
      last_use_[storage] = step;
      if (!user.call->borrows || !argument.layout) exposed_.insert(storage);
    });
  }

  // Whether only this program can see the memory, and only as the bytes that it is.
  bool is_private(const Node* storage) const {
    const bool is_foreign = storage->prim == Prim::kInput || (storage->prim == Prim::kResult &&
                                                              !storage->operands[0]->call->borrows);
    return !is_foreign && !storage->unaligned && !exposed_.contains(storage) &&
           is_dense(storage->shape, *storage->strides);
  }

  void place(const Kernel& kernel, const Instruction& store, size_t step) {
    const Node* value = store.buffer;
    if (std::cmp_greater_equal(value->id, graph_.size()) || storage_of(value) != value ||
        !is_private(value))
      return;
    for (const Instruction& load : kernel.body) {
      if (load.code != Code::kLoad || load.dtype != store.dtype || load.expr != store.expr)
        continue;
      const Node* old = storage_of(load.buffer);
      // Each element must be read only by the iteration that overwrites it.
      const auto conflicts = [&](const Instruction& other) {
        return other.is_access() && storage_of(other.buffer) == old &&
               (other.code == Code::kStore || other.expr != store.expr);
      };
      if (last_use_.at(old) != step || !is_private(old) ||
          element_count(old) != element_count(value) || std::ranges::any_of(kernel.body, conflicts))
        continue;
      last_use_[old] = last_use_.at(value);
      graph_.nodes()[value->id]->overwrites = old;
      return;
    }
  }

  ir::Graph& graph_;
  const loop::Schedule& schedule_;
  std::unordered_map<const Node*, size_t> last_use_;
  std::unordered_set<const Node*> exposed_;
};

}  // namespace

void reuse_dying_operands(ir::Graph& graph, const loop::Schedule& schedule) {
  InPlace(graph, schedule).run();
}

}  // namespace kiln::plan
