// The parts of the CUDA driver and of NVRTC that Kiln opens at run time, declared here so that
// building needs no CUDA toolkit. tests/cpp/cuda_api_test.cpp holds them against the real headers.
#pragma once

#include <cstddef>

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
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)

#define KILN_NVRTC(X)                                                              \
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

inline constexpr int kCudaMultiprocessorCount = 16;
inline constexpr int kCudaComputeCapabilityMajor = 75;
inline constexpr int kCudaComputeCapabilityMinor = 76;

}  // namespace kiln
