// Chooses the generator for each step of a schedule.
#pragma once

#include "loop/fusion.h"
#include "loop/source.h"

namespace kiln {

struct Generated {
  std::optional<loop::Source> source;  // none for a call that stays one
  Device device;
  size_t steps = 1;  // of the schedule, that it stands for
};

// For the step at `first`, and any that share its launch.
Generated generate_step(const loop::Schedule& schedule, size_t first, const Targets& targets);

}  // namespace kiln
