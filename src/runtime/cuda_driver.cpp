#include "runtime/cuda_driver.h"

#include <bit>

#include "base/error.h"

namespace kiln {
namespace {

const CudaDriver& driver() { return CudaDriver::get(); }

}  // namespace

CudaDriver::CudaDriver() : library(SharedLibrary::open("libcuda.so.1")) {
  if (!library)
    fail(Fault::kEnvironment, "cannot open the CUDA driver: ", SharedLibrary::last_error());
  KILN_CUDA_DRIVER(KILN_BIND_FUNCTION)
  try {
    KILN_CUDA_GRAPHS(KILN_BIND_FUNCTION)
    has_graphs = true;
  } catch (const Error&) {
    has_graphs = false;
  }
  check(cuInit(0), "starting the driver");
  int count = 0;
  check(cuDeviceGetCount(&count), "counting devices");
  devices = std::vector<CudaDevice>(count);
  for (int k = 0; k < count; ++k) check(cuDeviceGet(&devices[k].handle_, k), "finding a device");
}

const CudaDriver& CudaDriver::get() {
  // Never destroyed: other threads may launch while the process exits.
  static const CudaDriver* const instance = new CudaDriver;
  return *instance;
}

void CudaDriver::check(int status, std::string_view doing) const {
  if (status == 0) return;
  const char* message = nullptr;
  cuGetErrorString(status, &message);
  fail(Fault::kEnvironment, "CUDA error: ", message != nullptr ? message : "unknown", " (while ",
       doing, ')');
}

CudaDevice::Current::Current(const CudaDevice& device) : driver_(driver()) {
  driver().check(driver().cuCtxGetCurrent(&previous_), "asking for the context");
  if (previous_ == device.context()) {
    previous_ = nullptr;
  } else {
    driver().check(driver().cuCtxSetCurrent(device.context()), "selecting the device");
  }
}

CudaDevice::Current::~Current() {
  if (previous_ != nullptr) driver_.cuCtxSetCurrent(previous_);
}

BesideCaptures::BesideCaptures() : driver_(driver()) {
  driver_.cuThreadExchangeStreamCaptureMode(&other_mode_);
}

BesideCaptures::~BesideCaptures() { driver_.cuThreadExchangeStreamCaptureMode(&other_mode_); }

void GpuLaunch::encode_maps(std::span<const int64_t> sizes) {
  encoded_maps.clear();
  if (blocks <= 0) return;
  for (const TensorMap& map : maps)
    encoded_maps.push_back(encode(map, parameters[map.operand], sizes));
}

std::vector<void*> GpuLaunch::parameter_addresses() const {
  std::vector<void*> addresses;
  addresses.reserve(parameters.size() + encoded_maps.size());
  for (const int64_t& parameter : parameters) addresses.push_back(const_cast<int64_t*>(&parameter));
  for (const EncodedMap& map : encoded_maps) addresses.push_back(const_cast<EncodedMap*>(&map));
  return addresses;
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
  const BesideCaptures beside;
  void* module = nullptr;
  driver().check(driver().cuModuleLoadData(&module, cubin.data()), "loading kernels");
  return module;
}

void* CudaDevice::find_kernel(void* module, const std::string& name) const {
  const Current current(*this);
  const BesideCaptures beside;
  void* kernel = nullptr;
  driver().check(driver().cuModuleGetFunction(&kernel, module, name.c_str()), "finding a kernel");
  return kernel;
}

void CudaDevice::allow_shared_bytes(void* kernel, int bytes) const {
  const Current current(*this);
  const BesideCaptures beside;
  driver().check(driver().cuFuncSetAttribute(kernel, kCudaMostSharedBytes, bytes),
                 "reserving shared memory");
}

void CudaDevice::launch(const GpuLaunch& launch, void* stream) const {
  if (launch.blocks <= 0) return;
  if (launch.blocks > INT32_MAX)
    fail(Fault::kInput, "a kernel needs too many blocks: ", launch.blocks);
  const Current current(*this);
  const CudaLaunchAttribute early{.id = kCudaStartsEarly, .value = {1}};
  const CudaLaunchConfig config{.grid = {static_cast<unsigned>(launch.blocks), 1, 1},
                                .block = {static_cast<unsigned>(launch.threads), 1, 1},
                                .shared_bytes = static_cast<unsigned>(launch.shared_bytes),
                                .stream = stream,
                                .attributes = &early,
                                .attribute_count = launch.starts_early ? 1U : 0U};
  driver().check(driver().cuLaunchKernelEx(&config, launch.kernel,
                                           launch.parameter_addresses().data(), nullptr),
                 "launching a kernel");
}

void CudaDevice::read(void* to, const void* from, size_t bytes, void* stream) const {
  const Current current(*this);
  driver().check(driver().cuMemcpyDtoHAsync_v2(to, as_parameter(from), bytes, stream),
                 "reading a value");
  driver().check(driver().cuStreamSynchronize(stream), "reading a value");
}

void CudaDevice::write(void* to, const void* from, size_t bytes, void* stream) const {
  const Current current(*this);
  driver().check(driver().cuMemcpyHtoDAsync_v2(as_parameter(to), from, bytes, stream),
                 "copying to the device");
  driver().check(driver().cuStreamSynchronize(stream), "copying to the device");
}

std::shared_ptr<void> CudaDevice::allocate(size_t bytes, void* stream) const {
  const Current current(*this);
  // The default pool gives its memory back at every synchronisation.
  std::call_once(has_pool_, [&] {
    const CudaPoolProperties properties{.device = handle_};
    void* pool = nullptr;
    uint64_t kept = UINT64_MAX;
    driver().check(driver().cuMemPoolCreate(&pool, &properties), "making a memory pool");
    driver().cuMemPoolSetAttribute(pool, kCudaPoolReleaseThreshold, &kept);
    pool_ = pool;
  });
  unsigned long long address = 0;
  driver().check(driver().cuMemAllocFromPoolAsync(&address, bytes, pool_, stream),
                 cat("allocating ", bytes, " bytes"));
  return own(address, [=] { driver().cuMemFreeAsync(address, stream); });
}

std::shared_ptr<void> CudaDevice::allocate_lasting(size_t bytes) const {
  const Current current(*this);
  unsigned long long address = 0;
  const BesideCaptures beside;
  driver().check(driver().cuMemAlloc_v2(&address, bytes), cat("allocating ", bytes, " bytes"));
  return own(address, [=] { driver().cuMemFree_v2(address); });
}

std::shared_ptr<void> CudaDevice::own(unsigned long long address,
                                      std::function<void()> release) const {
  return {std::bit_cast<void*>(address), [this, release = std::move(release)](void*) {
            try {
              const Current current(*this);
              const BesideCaptures beside;
              release();
            } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver has shut down
            }
          }};
}

void CudaDevice::release_idle_memory() const {
  const BesideCaptures beside;
  if (pool_ != nullptr) driver().cuMemPoolTrimTo(pool_, 0);
}

void* CudaDevice::new_stream() const {
  const Current current(*this);
  void* stream = nullptr;
  driver().check(driver().cuStreamCreate(&stream, kCudaStreamNonBlocking), "making a stream");
  return stream;
}

}  // namespace kiln
