#include <algorithm>

#include "plan/plan.h"

namespace kiln::plan {
namespace {

using ir::Node;
using ir::Prim;
using Storage = Buffer::Storage;

class ProgramBuilder {
 public:
  ProgramBuilder(const ir::Graph& graph, const TraitsByDevice& targets)
      : graph_(graph), targets_(targets), is_given_(graph.context().sizes().size()) {
    program_.context = graph.shared_context();
    for (const auto& node : graph.nodes()) {
      if (node->prim == Prim::kInput) add_argument(*node);
      if (node->prim == Prim::kResult) results_of_[node->operands[0]].push_back(node.get());
      if (!node->is_external() && loop::storage_of(node.get())->prim == Prim::kInput)
        program_.buffers[buffer_of(node.get())].is_written = true;
    }
  }

  void add_kernel(ReadyKernel kernel) {
    Step step{std::move(kernel.launch)};
    for (const Node* value : kernel.buffers) {
      step.operands.push_back(buffer_of(value));
      program_.buffers[step.operands.back()].is_addressed = true;
    }
    program_.steps.push_back(std::move(step));
  }

  void add_call(const Node& node) {
    const Call& call = *node.call;
    Step step{call};
    for (const Node* operand : node.operands) step.operands.push_back(buffer_of(operand));
    for_each_leaf(call.arguments, [&](const Argument& argument) {
      if (argument.kind != Argument::Kind::kTensor) return;
      Buffer& buffer = program_.buffers[step.operands[argument.number]];
      if (!call.borrows && buffer.storage == Storage::kScratch) buffer.storage = Storage::kTensor;
      buffer.is_addressed |= argument.layout || builtin::serves(call);
    });
    for (const Node* result : results_of_[&node]) {
      step.results.resize(std::max<size_t>(step.results.size(), result->number + 1), kNoBuffer);
      step.results[result->number] = buffer_of(result);
    }
    program_.steps.push_back(std::move(step));
  }

  Program finish() {
    add_call(*graph_.nodes().back());
    allocate_results_as_given();
    return std::move(program_);
  }

 private:
  // A kernel needs only an address, so its result can have the shape that the caller gets. That
  // spares the host a view of each, such as of every bias's gradient.
  void allocate_results_as_given() {
    std::vector<int> uses_by_calls(program_.buffers.size());
    for (const Step& step : program_.steps) {
      const auto* call = std::get_if<Call>(&step.action);
      if (call == nullptr) continue;
      for_each_leaf(call->arguments, [&](const Argument& argument) {
        if (argument.kind == Argument::Kind::kTensor)
          ++uses_by_calls[step.operands[argument.number]];
      });
      for (const int id : step.results) {
        if (id != kNoBuffer) ++uses_by_calls[id];
      }
    }
    const Step& last = program_.steps.back();
    for_each_leaf(std::get<Call>(last.action).arguments, [&](const Argument& argument) {
      if (!argument.layout) return;
      const int id = last.operands[argument.number];
      Buffer& buffer = program_.buffers[id];
      const auto& [sizes, strides, offset] = *argument.layout;
      if (buffer.storage != Storage::kTensor || uses_by_calls[id] != 1 || !offset.is(0) ||
          element_count(graph_.context(), sizes) != element_count(graph_.context(), buffer.sizes) ||
          span_of(graph_.context(), sizes, strides) !=
              span_of(graph_.context(), buffer.sizes, buffer.strides))
        return;
      buffer.sizes = sizes;
      buffer.strides = strides;
    });
  }

  void add_argument(const Node& input) {
    program_.arguments.push_back(buffer_of(&input));
    const auto give = [&](Expr e) {
      if (e && e->kind == sym::Kind::kVar) is_given_[e->value] = true;
    };
    give(input.expr);
    std::ranges::for_each(input.shape, give);
    std::ranges::for_each(*input.strides, give);
  }

  // Scratch memory is laid out before the first step, from the sizes that the arguments give.
  bool is_sized_by_arguments(const Node& value) const {
    bool known = true;
    for (const Expr size : value.shape) {
      sym::visit(size, [&](Expr e) { known &= e->kind != sym::Kind::kVar || is_given_[e->value]; });
    }
    return known;
  }

  Storage storage_for(const Node& value) const {
    if (value.prim == Prim::kInput) return Storage::kArgument;
    if (value.prim == Prim::kResult && !value.operands[0]->call->writes_out)
      return Storage::kResult;
    return is_sized_by_arguments(value) ? Storage::kScratch : Storage::kTensor;
  }

  int buffer_of(const Node* value) {
    value = loop::storage_of(value);
    const auto [entry, is_new] = buffers_.try_emplace(value, program_.buffers.size());
    if (is_new) {
      const bool is_tensor = value->dtype != DType::kOpaque;
      program_.buffers.push_back(
          {.storage = storage_for(*value),
           .dtype = value->dtype,
           .device = value->device,
           .sizes = value->shape,
           .strides = *value->strides,
           .number = value->is_external() ? value->expr : Expr(),
           .is_aligned =
               is_tensor && targets_.at(value->device).assumes_aligned_buffers && !value->unaligned,
           .is_stable = value->stable});
    }
    return entry->second;
  }

  const ir::Graph& graph_;
  const TraitsByDevice& targets_;
  Program program_;
  std::vector<bool> is_given_;  // by size
  std::unordered_map<const Node*, int> buffers_;
  std::unordered_map<const Node*, std::vector<const Node*>> results_of_;
};

}  // namespace

Program build_program(const ir::Graph& graph, const loop::Schedule& schedule,
                      std::vector<ReadyKernel> kernels, const TraitsByDevice& targets) {
  ProgramBuilder builder(graph, targets);
  auto next_kernel = kernels.begin();
  for (size_t step = 0; step < schedule.steps.size();) {
    const auto* call = std::get_if<const Node*>(&schedule.steps[step]);
    if (call != nullptr && !(*call)->is_kernel_call()) {
      builder.add_call(**call);
      ++step;
    } else {
      step += next_kernel->steps;
      builder.add_kernel(std::move(*next_kernel++));
    }
  }
  return builder.finish();
}

}  // namespace kiln::plan
