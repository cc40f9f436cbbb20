// Turns a schedule into a program: steps, and the memory that they use.
#pragma once

#include "loop/fusion.h"
#include "runtime/program.h"

namespace kiln::plan {

// Lets a kernel store over an operand that nothing reads afterwards. This changes the kernel's
// source, so it comes before that is generated.
void reuse_dying_operands(ir::Graph& graph, const loop::Schedule& schedule);

// A kernel of the schedule, compiled.
struct ReadyKernel {
  Launch launch;
  std::vector<const ir::Node*> buffers;
  size_t steps = 1;  // that it stands for
};

// `kernels` are in the schedule's order.
Program build_program(const ir::Graph& graph, const loop::Schedule& schedule,
                      std::vector<ReadyKernel> kernels, const TraitsByDevice& targets);

// By step: what keeps it out of a CUDA graph, if anything but its device does.
std::vector<std::string_view> capture_obstacles(const Program& program);

// Cuts the steps into segments. `copiers` has an entry for each device whose work can be captured.
void cut_segments(Program& program, const std::map<Device, Launch>& copiers);

// Fills in each step's `creates` and `releases`, and gives scratch buffers their slots.
void plan_memory(Program& program, const TraitsByDevice& targets);

// Has a run of a library's products, each of which adds to the one before, work in the last's
// result.
void add_products_in_place(Program& program);

}  // namespace kiln::plan
