#include "package/placement.h"

#include "base/error.h"

namespace kiln::package {

void move_to_gpu(Package& package, int cuda_index) {
  if (cuda_index < 0) fail(Fault::kInput, "there is no GPU ", cuda_index);
  Device old;
  const auto move = [&](Device& device) {
    if (!device.is_cuda()) return;
    if (old.is_cuda() && device != old)
      fail(Fault::kInput, "the package uses both ", old, " and ", device, ", and cannot be moved");
    old = std::exchange(device, {cuda_index});
  };
  const auto move_program = [&](Program& program) {
    for (Buffer& buffer : program.buffers) move(buffer.device);
    for (Slot& slot : program.slots) move(slot.device);
    for (Step& step : program.steps) {
      if (auto* launch = std::get_if<Launch>(&step.action)) move(launch->device);
    }
    for (Segment& segment : program.segments) {
      if (segment.copier) move(segment.copier->device);
    }
  };
  for (Port& port : package.inputs) move(port.device);
  for (Port& port : package.outputs) move(port.device);
  for (Weight& weight : package.weights) move(weight.device);
  for (Build& build : package.builds) {
    for (Routine& folding : build.foldings) for_each_program(folding.program, move_program);
    for (Variant& variant : build.variants) {
      for_each_program(variant.routine.program, move_program);
      for (Constant& constant : variant.constants) {
        if (constant.kind == "device" && constant.value.starts_with("cuda"))
          constant.value = cat(Device{cuda_index});
      }
    }
  }
}

}  // namespace kiln::package
