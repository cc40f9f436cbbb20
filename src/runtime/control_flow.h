// Runs the bodies of a program's branches and loops: see builtin::kIf and builtin::kWhile.
#pragma once

#include "runtime/step_runner.h"

namespace kiln {

// Throws unless the call fits the program's bodies.
void check_bodies(const Program& program, const Call& call);

// `tensors` are those among the call's arguments. Gives nothing if a body's check has failed.
std::optional<std::vector<HostValue>> run_control_flow(const LoadedProgram& loaded,
                                                       const Call& call,
                                                       std::vector<HostValue> tensors,
                                                       Extents sizes);

}  // namespace kiln
