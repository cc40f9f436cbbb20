#pragma once

#include "compile/compiler.h"
#include "runtime/executor.h"

namespace kiln::python {

// What Python knows as a Compiler: it also holds what the programs that it loads share.
struct Session {
  Compiler compiler;
  std::weak_ptr<ScratchPool> scratch;  // lives as long as any program does
  std::shared_ptr<GraphCounts> graph_counts = std::make_shared<GraphCounts>();
  std::shared_ptr<std::atomic<int64_t>> runs = std::make_shared<std::atomic<int64_t>>();
};

}  // namespace kiln::python
