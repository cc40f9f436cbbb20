#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/shared_library.h"
#include "runtime/cuda_api.h"
#include "runtime/tensor_map.h"

namespace kiln {

struct GpuLaunch {
  void* kernel = nullptr;
  int64_t blocks = 0;
  int threads = 0;
  std::vector<int64_t> parameters;  // pointers and sizes alike
  bool starts_early = false;
  int shared_bytes = 0;
  // These belong to the program. The kernel takes them after its other parameters.
  std::span<const TensorMap> maps;
  std::vector<EncodedMap> encoded_maps;

  // Call it whenever the parameters have changed.
  void encode_maps(std::span<const int64_t> sizes);
  // As the driver takes them.
  std::vector<void*> parameter_addresses() const;
};

inline int64_t as_parameter(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

struct CudaDriver;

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
  void allow_shared_bytes(void* kernel, int bytes) const;
  // Does nothing without blocks.
  void launch(const GpuLaunch& launch, void* stream) const;
  // These two wait for the stream.
  void read(void* to, const void* from, size_t bytes, void* stream) const;
  void write(void* to, const void* from, size_t bytes, void* stream) const;
  // For use in the stream's order, in which it is freed too.
  std::shared_ptr<void> allocate(size_t bytes, void* stream) const;
  // For any stream, even during a capture. Freeing it waits for the device.
  std::shared_ptr<void> allocate_lasting(size_t bytes) const;
  // What `allocate` has freed is kept for later calls, until this.
  void release_idle_memory() const;
  // One that no other stream waits for. It is never destroyed.
  void* new_stream() const;

  // Makes the device's context current for a while. A thread that had none keeps it.
  class Current {
   public:
    explicit Current(const CudaDevice& device);
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    const CudaDriver& driver_;
    void* previous_ = nullptr;
  };

 private:
  friend struct CudaDriver;

  std::shared_ptr<void> own(unsigned long long address, std::function<void()> release) const;
  int attribute(int which) const;
  void* context() const;

  int handle_ = 0;
  mutable std::atomic<void*> context_ = nullptr;
  mutable std::once_flag has_pool_;
  mutable std::atomic<void*> pool_ = nullptr;
};

// For a while, lets this thread make the calls that a capture on another stream, such as the
// user's, would refuse and be spoilt by.
class BesideCaptures {
 public:
  BesideCaptures();
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;
  ~BesideCaptures();

 private:
  const CudaDriver& driver_;
  int other_mode_ = kCudaCaptureRelaxed;
};

struct CudaDriver {
  static const CudaDriver& get();
  void check(int status, std::string_view doing) const;

  std::unique_ptr<SharedLibrary> library;
  KILN_CUDA_DRIVER(KILN_DECLARE_FUNCTION)
  KILN_CUDA_GRAPHS(KILN_DECLARE_FUNCTION)
  bool has_graphs = false;
  std::vector<CudaDevice> devices;

 private:
  CudaDriver();
};

}  // namespace kiln
