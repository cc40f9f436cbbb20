#pragma once

#include "compile/compiler.h"
#include "runtime/executor.h"

namespace kiln::python {

// What Python knows as a Program. It can run once it has been loaded.
struct Compiled {
  std::unique_ptr<Executor> executor;
  Compilation facts;  // whose program moves to the executor
  std::shared_ptr<std::atomic<int64_t>> runs;

  const Program& program() const { return executor ? executor->program() : facts.program; }
};

}  // namespace kiln::python
