// The targets that a compiler has.
#pragma once

#include "targets/target.h"

namespace kiln {

class Targets {
 public:
  // Has every target of src/targets.
  Targets();
  explicit Targets(std::vector<std::shared_ptr<const Target>> all) : all_(std::move(all)) {}

  const Target& serving(Device device) const;
  // Describes each device that the graph uses.
  TraitsByDevice traits_for(const ir::Graph& graph, const MachineOptions& machine) const;

 private:
  std::vector<std::shared_ptr<const Target>> all_;
};

}  // namespace kiln
