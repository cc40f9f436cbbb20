#pragma once

#include <nanobind/nanobind.h>

#include "compile/compiler.h"
#include "runtime/executor.h"

namespace kiln::python {

// What Python knows as a Program. It can run once it has been loaded.
struct Compiled {
  std::unique_ptr<Executor> executor;
  CompiledProgram facts;  // whose program moves to the executor
  std::shared_ptr<std::atomic<int64_t>> runs;
  // (the step's sites, an error's message) -> text that says where in the user's code that was
  nanobind::object locate;
  // If set: see Executor::Progress.
  nanobind::object on_step;
  // Null for a program with work on a GPU, whose kernels a profiler sees by itself, graphs and all.
  nanobind::object is_profiling;
  nanobind::object profiler_range;

  const Program& program() const { return executor ? executor->program() : facts.program; }
};

}  // namespace kiln::python
