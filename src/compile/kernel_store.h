// Compiles the kernels that neither this process nor the disk cache has: each distinct one once,
// several to a unit, and units on all cores.
#pragma once

#include "compile/disk_cache.h"
#include "targets/target.h"

namespace kiln {

class KernelStore {
 public:
  struct Request {
    const loop::Source* source;
    const Target* target;
    int architecture;
    std::string_view toolchain;  // identifies what would compile it
  };

  struct Compiled {
    std::shared_ptr<Binary> binary;
    std::string name;
    bool is_reused = false;
  };

  // Sees each unit before it is compiled.
  using Inspector = std::function<void(const Target&, const Unit&)>;

  std::vector<Compiled> get(const std::vector<Request>& requests, DiskCache& disk,
                            const Inspector& inspect);

  // Gives null if it is not to be had.
  std::shared_ptr<Binary> find_binary(const std::string& id, const DiskCache& disk);

 private:
  std::shared_ptr<Binary> find_kernel(const std::string& key, const DiskCache& disk);

  ForkSafeMutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Binary>> binaries_;  // by id
  std::unordered_map<std::string, std::string> homes_;  // for a kernel's key, its binary's id
};

}  // namespace kiln
