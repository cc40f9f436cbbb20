#include "compile/generation.h"

#include "ir/kernel_calls.h"
#include "targets/cpu/attention.h"
#include "targets/cpu/generate.h"
#include "targets/cpu/selection.h"
#include "targets/cuda/bundle.h"
#include "targets/cuda/calls.h"
#include "targets/cuda/generate.h"

namespace kiln {
namespace {

using loop::Kernel;
using loop::Schedule;

const Kernel* kernel_at(const Schedule& schedule, size_t step) {
  return step < schedule.steps.size() ? std::get_if<Kernel>(&schedule.steps[step]) : nullptr;
}

// None unless the step is one of Kiln's kernels.
std::optional<Device> device_at(const Schedule& schedule, size_t step) {
  if (step == schedule.steps.size()) return std::nullopt;
  if (const Kernel* kernel = kernel_at(schedule, step)) return kernel->device;
  const ir::Node& call = *std::get<const ir::Node*>(schedule.steps[step]);
  return ir::becomes_kernel(*call.call) ? std::optional(call.operands[0]->device) : std::nullopt;
}

loop::Source for_cpu(const Schedule& schedule, size_t step, const Target& target) {
  if (const Kernel* kernel = kernel_at(schedule, step)) return cpu::generate(*kernel, target);
  const ir::Node& call = *schedule.values[step][0];
  const bool selects = call.call->name == ir::kSelect;
  return (selects ? cpu::generate_selection : cpu::generate_attention)(call, target);
}

Generated for_gpu(const Schedule& schedule, size_t first, Device device, const Target& target) {
  cuda::Bundle bundle(target);
  for (const Kernel* next = kernel_at(schedule, first); next != nullptr && bundle.add(*next);)
    next = kernel_at(schedule, first + bundle.size());
  const size_t steps = std::max<size_t>(bundle.size(), 1);
  const auto alone = [&] {
    const Kernel* kernel = kernel_at(schedule, first);
    return kernel != nullptr ? cuda::write_body(*kernel, target)
                             : cuda::write_call(*schedule.values[first][0]);
  };
  return {cuda::finish(steps > 1 ? bundle.write_body() : alone()), device, steps};
}

}  // namespace

Generated generate_step(const Schedule& schedule, size_t first, const Targets& targets) {
  const std::optional<Device> device = device_at(schedule, first);
  if (!device) return {};
  const Target& target = targets.at(*device);
  return target.is_gpu ? for_gpu(schedule, first, *device, target)
                       : Generated{for_cpu(schedule, first, target), *device};
}

}  // namespace kiln
