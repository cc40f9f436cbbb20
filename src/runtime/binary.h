// Machine code for some kernels, loaded when first asked for.
#pragma once

#include <map>
#include <string>

#include "base/digest.h"
#include "base/dtype.h"
#include "base/fork.h"
#include "base/shared_library.h"

namespace kiln {

// Each thread has this much memory for a kernel's own use, on a 64-byte boundary. Its first eight
// bytes are zero when the thread starts on a launch, which may call the kernel several times.
inline constexpr size_t kWorkspaceBytes = 2 << 20;

// Returns 0, or the position of a failed check counting from 1.
using CpuKernel = int (*)(void* const* pointers, const int64_t* sizes, int64_t begin, int64_t end,
                          void* workspace);

class Binary {
 public:
  // A shared object, a cubin or PTX.
  explicit Binary(std::string bytes) : bytes_(std::move(bytes)), id_(digest(bytes_)) {}

  const std::string& bytes() const { return bytes_; }
  const std::string& id() const { return id_; }

  CpuKernel cpu_kernel(const std::string& name);
  // The driver's handle. Modules are never unloaded, since the device may still be running them.
  void* cuda_kernel(Device device, const std::string& name);

 private:
  std::string bytes_;
  std::string id_;
  ForkSafeMutex mutex_;
  std::unique_ptr<SharedLibrary> library_;
  std::map<Device, void*> modules_;
};

}  // namespace kiln
