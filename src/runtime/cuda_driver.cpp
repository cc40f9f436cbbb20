#include "runtime/cuda_driver.h"

#include <vector>

#include "base/error.h"
#include "base/shared_library.h"
#include "runtime/cuda_api.h"

namespace kiln {

struct CudaDevice::Driver {
  Driver() : library(SharedLibrary::open("libcuda.so.1")) {
    if (!library) {
      fail(Fault::kEnvironment, "cannot open the CUDA driver: ", SharedLibrary::last_error());
    }
    KILN_CUDA_DRIVER(KILN_BIND_FUNCTION)
    check(cuInit(0), "starting the driver");
    int count = 0;
    check(cuDeviceGetCount(&count), "counting devices");
    devices = std::vector<CudaDevice>(count);
    for (int k = 0; k < count; ++k) check(cuDeviceGet(&devices[k].handle_, k), "finding a device");
  }

  void check(int status, std::string_view doing) const {
    if (status == 0) return;
    const char* message = nullptr;
    cuGetErrorString(status, &message);
    fail(Fault::kEnvironment, "CUDA error: ", message != nullptr ? message : "unknown", " (while ",
         doing, ')');
  }

  std::unique_ptr<SharedLibrary> library;
  KILN_CUDA_DRIVER(KILN_DECLARE_FUNCTION)
  std::vector<CudaDevice> devices;
};

// Makes the device's context current for a while. A thread that had none keeps it.
class CudaDevice::Current {
 public:
  explicit Current(const CudaDevice& device) {
    driver().check(driver().cuCtxGetCurrent(&previous_), "asking for the context");
    if (previous_ == device.context()) {
      previous_ = nullptr;
    } else {
      driver().check(driver().cuCtxSetCurrent(device.context()), "selecting the device");
    }
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    if (previous_ != nullptr) driver().cuCtxSetCurrent(previous_);
  }

 private:
  void* previous_ = nullptr;
};

const CudaDevice::Driver& CudaDevice::driver() {
  // Never destroyed: other threads may launch while the process exits.
  static const Driver* const instance = new Driver;
  return *instance;
}

const CudaDevice& CudaDevice::get(Device device) {
  const auto& devices = driver().devices;
  if (device.cuda_index >= std::ssize(devices)) fail(Fault::kInput, "there is no device ", device);
  return devices[device.cuda_index];
}

void* CudaDevice::context() const {
  void* context = context_.load(std::memory_order_acquire);
  if (context == nullptr) {
    driver().check(driver().cuDevicePrimaryCtxRetain(&context, handle_), "opening the device");
    context_.store(context, std::memory_order_release);
  }
  return context;
}

int CudaDevice::attribute(int which) const {
  int value = 0;
  driver().check(driver().cuDeviceGetAttribute(&value, which, handle_), "describing the device");
  return value;
}

int CudaDevice::multiprocessors() const { return attribute(kCudaMultiprocessorCount); }

int CudaDevice::compute_capability() const {
  return 10 * attribute(kCudaComputeCapabilityMajor) + attribute(kCudaComputeCapabilityMinor);
}

void* CudaDevice::load_module(const std::string& cubin) const {
  const Current current(*this);
  void* module = nullptr;
  driver().check(driver().cuModuleLoadData(&module, cubin.data()), "loading kernels");
  return module;
}

void* CudaDevice::find_kernel(void* module, const std::string& name) const {
  const Current current(*this);
  void* kernel = nullptr;
  driver().check(driver().cuModuleGetFunction(&kernel, module, name.c_str()), "finding a kernel");
  return kernel;
}

void CudaDevice::launch(void* kernel, int64_t blocks, int threads, void* stream,
                        void** parameters) const {
  if (blocks > INT32_MAX) fail(Fault::kInput, "a kernel needs too many blocks: ", blocks);
  const Current current(*this);
  driver().check(
      driver().cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, nullptr),
      "launching a kernel");
}

}  // namespace kiln
