#include "base/cpu_levels.h"
#include "compile/toolchain.h"
#include "runtime/cuda_driver.h"

namespace kiln {

Target detect_target(Device device, int cpu_threads, int architecture) {
  if (!device.is_cuda()) {
    const int level = architecture != 0 ? architecture : detect_cpu_level();
    return {.processors = cpu_threads,
            .vector_bytes = kCpuLevels.at(level - 1).vector_bytes,
            .vector_registers = kCpuLevels.at(level - 1).vector_registers,
            .architecture = architecture};
  }
  const CudaDevice& gpu = CudaDevice::get(device);
  return {.is_gpu = true,
          .processors = gpu.multiprocessors(),
          .architecture = architecture != 0 ? architecture : gpu.compute_capability()};
}

}  // namespace kiln
