#include "runtime/binary.h"

#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "runtime/cuda_driver.h"

namespace kiln {

CpuKernel Binary::cpu_kernel(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (!library_) {
    const TemporaryFolder folder;
    std::string path = folder.file("kernels.so");
    // perf looks for names in the file once the process has ended.
    if (const char* kept = std::getenv("KILN_DUMP_DIR"); kept != nullptr && *kept != '\0') {
      std::error_code ignored;
      std::filesystem::create_directories(kept, ignored);
      path = cat(kept, '/', folder.name(), ".so");
    }
    write_file(path, bytes_);
    library_ = SharedLibrary::open(path);
    if (!library_) {
      fail(Fault::kEnvironment, "cannot load compiled kernels: ", SharedLibrary::last_error(),
           ". If that folder forbids running code, set TMPDIR to one that allows it.");
    }
  }
  CpuKernel kernel = nullptr;
  library_->bind(kernel, name.c_str());
  return kernel;
}

void* Binary::cuda_kernel(Device device, const std::string& name) {
  const CudaDevice& gpu = CudaDevice::get(device);
  const std::scoped_lock lock(mutex_);
  void*& module = modules_[device];
  if (module == nullptr) module = gpu.load_module(bytes_);
  return gpu.find_kernel(module, name);
}

}  // namespace kiln
