#include "runtime/binary.h"

#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "runtime/cuda_driver.h"
#include "runtime/gpu_code.h"

namespace kiln {
namespace {

std::unique_ptr<SharedLibrary> load_library(const std::string& bytes, const std::string& id) {
  const TemporaryFolder folder;
  // A removed folder's name may come again, and dlopen would give what it once loaded from there.
  const std::string name = cat("kernels-", id, ".so");
  std::string path = folder.file(name);
  // perf looks for names in the file once the process has ended.
  if (const char* kept = std::getenv("KILN_DUMP_DIR"); kept != nullptr && *kept != '\0') {
    std::error_code ignored;
    std::filesystem::create_directories(kept, ignored);
    path = cat(kept, '/', folder.name(), '-', name);
    write_file(path, bytes);
  } else {
    folder.write(name, bytes);
  }
  if (auto library = SharedLibrary::open(path)) return library;
  fail(Fault::kEnvironment, "cannot load compiled kernels: ", SharedLibrary::last_error(),
       ". If that folder forbids running code, set TMPDIR to one that allows it.");
}

}  // namespace

CpuKernel Binary::cpu_kernel(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (!library_) library_ = while_building([&] { return load_library(bytes_, id_); });
  CpuKernel kernel = nullptr;
  library_->bind(kernel, name.c_str());
  return kernel;
}

void* Binary::cuda_kernel(Device device, const std::string& name) {
  const CudaDevice& gpu = CudaDevice::get(device);
  const std::scoped_lock lock(mutex_);
  void*& module = modules_[device];
  if (module == nullptr)
    module = gpu.load_module(std::string(gpu_code_for(bytes_, gpu.compute_capability())));
  return gpu.find_kernel(module, name);
}

}  // namespace kiln
