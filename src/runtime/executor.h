// Runs a program. Any number of threads may call at once.
#pragma once

#include "runtime/host.h"
#include "runtime/program.h"
#include "runtime/scratch_pool.h"

namespace kiln {

class Executor {
 public:
  Executor(Program program, std::unique_ptr<Host> host, std::shared_ptr<ScratchPool> scratch);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  // Takes the arguments over, and lets go of each after its last use.
  HostValue run(std::vector<HostValue> arguments);

  const Program& program() const { return program_; }
  Host& host() const { return *host_; }

 private:
  class Run;

  Program program_;
  std::unique_ptr<Host> host_;
  std::shared_ptr<ScratchPool> scratch_;
  std::vector<void*> kernels_;  // by step
  std::mutex mutex_;
  std::vector<std::unique_ptr<Run>> idle_;
};

}  // namespace kiln
