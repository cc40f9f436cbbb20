#include "compile/toolchain.h"
#include "runtime/cuda_driver.h"

namespace kiln {
namespace {

int cpu_vector_bytes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return 64;
  }
  if (__builtin_cpu_supports("avx2")) return 32;
#endif
  return 16;
}

}  // namespace

Target detect_target(Device device, int cpu_threads) {
  if (!device.is_cuda()) return {.processors = cpu_threads, .vector_bytes = cpu_vector_bytes()};
  const CudaDevice& gpu = CudaDevice::get(device);
  return {.is_gpu = true,
          .processors = gpu.multiprocessors(),
          .architecture = gpu.compute_capability()};
}

}  // namespace kiln
