// The parts of the CUDA driver and of NVRTC that Kiln opens at run time, declared here so that
// building needs no CUDA toolkit. tests/cpp/cuda_api_test.cpp holds them against the real headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// X(symbol, parameters...). All return a status, which is 0 for success; handles are void*.
#define KILN_CUDA_DRIVER(X)                                                                      \
  X(cuInit, unsigned)                                                                            \
  X(cuGetErrorString, int, const char**)                                                         \
  X(cuDeviceGetCount, int*)                                                                      \
  X(cuDeviceGet, int*, int)                                                                      \
  X(cuDeviceGetAttribute, int*, int, int)                                                        \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                       \
  X(cuCtxGetCurrent, void**)                                                                     \
  X(cuCtxSetCurrent, void*)                                                                      \
  X(cuModuleLoadData, void**, const void*)                                                       \
  X(cuModuleGetFunction, void**, void*, const char*)                                             \
  X(cuMemcpyDtoHAsync_v2, void*, unsigned long long, size_t, void*)                              \
  X(cuStreamSynchronize, void*)                                                                  \
  X(cuStreamCreate, void**, unsigned)                                                            \
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)

// These need a driver for CUDA 12.3 or later.
#define KILN_CUDA_GRAPHS(X)                                                                 \
  X(cuStreamIsCapturing, void*, int*)                                                       \
  X(cuStreamBeginCapture_v2, void*, int)                                                    \
  X(cuStreamGetCaptureInfo_v3, void*, int*, uint64_t*, void**, void* const**, const void**, \
    size_t*)                                                                                \
  X(cuStreamEndCapture, void*, void**)                                                      \
  X(cuGraphInstantiateWithFlags, void**, void*, unsigned long long)                         \
  X(cuGraphExecKernelNodeSetParams_v2, void*, void*, const kiln::CudaKernelNode*)           \
  X(cuGraphLaunch, void*, void*)                                                            \
  X(cuGraphExecDestroy, void*)                                                              \
  X(cuGraphDestroy, void*)

#define KILN_NVRTC(X)                                                              \
  X(nvrtcVersion, int*, int*)                                                      \
  X(nvrtcCreateProgram, void**, const char*, const char*, int, const char* const*, \
    const char* const*)                                                            \
  X(nvrtcCompileProgram, void*, int, const char* const*)                           \
  X(nvrtcGetProgramLogSize, void*, size_t*)                                        \
  X(nvrtcGetProgramLog, void*, char*)                                              \
  X(nvrtcGetCUBINSize, void*, size_t*)                                             \
  X(nvrtcGetCUBIN, void*, char*)                                                   \
  X(nvrtcDestroyProgram, void**)

#define KILN_DECLARE_FUNCTION(symbol, ...) int (*symbol)(__VA_ARGS__) = nullptr;
#define KILN_BIND_FUNCTION(symbol, ...) library->bind(symbol, #symbol);

namespace kiln {

struct CudaKernelNode {
  void* function;
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void** parameters;
  void** extra;
  void* kernel;
  void* context;
};

inline constexpr unsigned kCudaStreamNonBlocking = 1;
inline constexpr int kCudaCaptureThreadLocal = 1;
inline constexpr int kCudaMultiprocessorCount = 16;
inline constexpr int kCudaComputeCapabilityMajor = 75;
inline constexpr int kCudaComputeCapabilityMinor = 76;

}  // namespace kiln
