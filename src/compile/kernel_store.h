// Compiles kernels, each distinct one once: several to a unit, and units on all cores.
#pragma once

#include "ir/target.h"
#include "kernel/source.h"

namespace kiln {

// Source for one run of a compiler.
struct Unit {
  Target target;
  std::string source;
  std::vector<std::pair<std::string, int>> kernels;  // names and widths
};

class KernelStore {
 public:
  struct Request {
    const kernel::Source* source;
    Target target;
  };

  struct Compiled {
    std::shared_ptr<Binary> binary;
    std::string name;
  };

  struct Outcome {
    std::vector<Compiled> kernels;  // for each request
    int compiled = 0;
    int reused = 0;  // distinct kernels that an earlier program had compiled
  };

  // Makes a unit's machine code. It is called on several threads at once.
  using Toolchain = std::function<std::string(const Unit&)>;

  explicit KernelStore(Toolchain toolchain) : toolchain_(std::move(toolchain)) {}

  Outcome get(const std::vector<Request>& requests,
              const std::function<void(const Unit&)>& inspect);

 private:
  Toolchain toolchain_;
  std::mutex mutex_;
  std::unordered_map<std::string, Compiled> known_;
};

}  // namespace kiln
