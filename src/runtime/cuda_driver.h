#pragma once

#include <atomic>
#include <string>

#include "base/dtype.h"

namespace kiln {

// A GPU, used through the primary context that PyTorch uses. Any thread may call, whichever
// context it has.
class CudaDevice {
 public:
  static const CudaDevice& get(Device device);

  int multiprocessors() const;
  // Such as 90.
  int compute_capability() const;

  void* load_module(const std::string& cubin) const;
  void* find_kernel(void* module, const std::string& name) const;
  void launch(void* kernel, int64_t blocks, int threads, void* stream, void** parameters) const;

 private:
  struct Driver;
  class Current;

  static const Driver& driver();
  int attribute(int which) const;
  void* context() const;

  int handle_ = 0;
  mutable std::atomic<void*> context_ = nullptr;
};

}  // namespace kiln
