#include "targets/targets.h"

#include "base/error.h"
#include "targets/cpu/target.h"
#include "targets/cuda/target.h"

namespace kiln {

Targets::Targets() : all_{cpu::make_target(), cuda::make_target()} {}

const Target& Targets::serving(Device device) const {
  for (const auto& target : all_) {
    if (target->serves(device)) return *target;
  }
  fail(Fault::kInternal, "no target serves ", device);
}

TraitsByDevice Targets::traits_for(const ir::Graph& graph, const MachineOptions& machine) const {
  TraitsByDevice traits;
  for (const auto& node : graph.nodes()) {
    if (!traits.contains(node->device))
      traits.emplace(node->device, serving(node->device).traits(node->device, machine));
  }
  return traits;
}

}  // namespace kiln
