#include <algorithm>
#include <ranges>

#include "plan/plan.h"

namespace kiln::plan {
namespace {

// Gives the argument that a library's product adds its result to, or null.
const Argument* addend_of(const Step& step) {
  const auto* call = std::get_if<Call>(&step.action);
  if (call == nullptr || !call->writes_out) return nullptr;
  if (call->name == builtin::kProduct) return &call->arguments.at(2);
  return call->name == "aten.addmm.default" ? &call->arguments.at(0) : nullptr;
}

bool can_become(const Buffer& addend, const std::optional<Layout>& window, const Buffer& result) {
  const auto is_fixed = [](Expr size) { return size.constant().has_value(); };
  return addend.storage == Buffer::Storage::kScratch && addend.dtype == result.dtype &&
         addend.sizes == result.sizes && addend.strides == result.strides &&
         std::ranges::all_of(addend.sizes, is_fixed) &&
         (!window || *window == Layout{result.sizes, result.strides, window->offset * 0});
}

}  // namespace

void add_products_in_place(Program& program) {
  std::vector<int> readings(program.buffers.size());
  std::vector<Step*> makers(program.buffers.size());
  for (Step& step : program.steps) {
    const auto* call = std::get_if<Call>(&step.action);
    if (call == nullptr) {
      for (const int id : step.operands) ++readings[id];
      continue;
    }
    for_each_leaf(call->arguments, [&](const Argument& argument) {
      if (argument.kind == Argument::Kind::kTensor) ++readings[step.operands[argument.number]];
    });
    const bool is_product = call->name == "aten.mm.default" || addend_of(step) != nullptr;
    if (is_product && call->writes_out) makers[step.results.at(0)] = &step;
  }
  for (Step& step : program.steps | std::views::reverse) {
    const Argument* addend = addend_of(step);
    if (addend == nullptr || addend->kind != Argument::Kind::kTensor) continue;
    int& id = step.operands[addend->number];
    const int result = step.results.at(0);
    if (readings[id] != 1 || makers[id] == nullptr ||
        !can_become(program.buffers[id], addend->layout, program.buffers[result]))
      continue;
    makers[id]->results[0] = result;
    program.buffers[result].is_addressed = true;
    // Nothing uses it now, so it needs no slot.
    program.buffers[std::exchange(id, result)].storage = Buffer::Storage::kTensor;
  }
}

}  // namespace kiln::plan
