// Compiles the kernels that neither this process nor the disk cache has: each distinct one once,
// several to a unit, and units on all cores.
#pragma once

#include "compile/disk_cache.h"
#include "ir/target.h"
#include "loop/source.h"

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
    const loop::Source* source;
    Target target;
    std::string_view toolchain;  // identifies what would compile it
  };

  struct Compiled {
    std::shared_ptr<Binary> binary;
    std::string name;
    bool is_reused = false;
  };

  // Makes a unit's machine code. It is called on several threads at once.
  using Toolchain = std::function<std::string(const Unit&)>;

  explicit KernelStore(Toolchain toolchain) : toolchain_(std::move(toolchain)) {}

  std::vector<Compiled> get(const std::vector<Request>& requests, DiskCache& disk,
                            const std::function<void(const Unit&)>& inspect);

  // Null if it is not to be had.
  std::shared_ptr<Binary> find_binary(const std::string& id, const DiskCache& disk);

 private:
  std::shared_ptr<Binary> find_kernel(const std::string& key, const DiskCache& disk);
  Toolchain toolchain_;
  ForkSafeMutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Binary>> binaries_;  // by id
  std::unordered_map<std::string, std::string> homes_;  // for a kernel's key, its binary's id
};

}  // namespace kiln
