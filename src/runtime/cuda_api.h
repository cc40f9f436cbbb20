// The parts of the CUDA driver, NVRTC and cuBLASLt that Kiln opens at run time, declared here so
// that building needs no toolkit. tests/cpp/cuda_api_test.cpp holds them against the real headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// X(symbol, parameters...). All return a status, which is 0 for success; handles are void*.
#define KILN_CUDA_DRIVER(X)                                                                \
  X(cuInit, unsigned)                                                                      \
  X(cuGetErrorString, int, const char**)                                                   \
  X(cuDeviceGetCount, int*)                                                                \
  X(cuDeviceGet, int*, int)                                                                \
  X(cuDeviceGetAttribute, int*, int, int)                                                  \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                 \
  X(cuCtxGetCurrent, void**)                                                               \
  X(cuCtxSetCurrent, void*)                                                                \
  X(cuModuleLoadData, void**, const void*)                                                 \
  X(cuModuleGetFunction, void**, void*, const char*)                                       \
  X(cuFuncSetAttribute, void*, int, int)                                                   \
  X(cuTensorMapEncodeTiled, void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, \
    const uint32_t*, const uint32_t*, int, int, int, int)                                  \
  X(cuMemcpyDtoHAsync_v2, void*, unsigned long long, size_t, void*)                        \
  X(cuMemcpyHtoDAsync_v2, unsigned long long, const void*, size_t, void*)                  \
  X(cuMemAlloc_v2, unsigned long long*, size_t)                                            \
  X(cuMemFree_v2, unsigned long long)                                                      \
  X(cuThreadExchangeStreamCaptureMode, int*)                                               \
  X(cuMemPoolCreate, void**, const kiln::CudaPoolProperties*)                              \
  X(cuMemPoolSetAttribute, void*, int, void*)                                              \
  X(cuMemPoolTrimTo, void*, size_t)                                                        \
  X(cuMemAllocFromPoolAsync, unsigned long long*, size_t, void*, void*)                    \
  X(cuMemFreeAsync, unsigned long long, void*)                                             \
  X(cuStreamSynchronize, void*)                                                            \
  X(cuStreamCreate, void**, unsigned)                                                      \
  X(cuLaunchKernelEx, const kiln::CudaLaunchConfig*, void*, void**, void**)

// These need a driver for CUDA 12.3 or later.
#define KILN_CUDA_GRAPHS(X)                                                                 \
  X(cuStreamIsCapturing, void*, int*)                                                       \
  X(cuStreamBeginCapture_v2, void*, int)                                                    \
  X(cuStreamGetCaptureInfo_v3, void*, int*, uint64_t*, void**, void* const**, const void**, \
    size_t*)                                                                                \
  X(cuStreamUpdateCaptureDependencies_v2, void*, void**, const void*, size_t, unsigned)     \
  X(cuStreamEndCapture, void*, void**)                                                      \
  X(cuGraphInstantiateWithFlags, void**, void*, unsigned long long)                         \
  X(cuGraphExecKernelNodeSetParams_v2, void*, void*, const kiln::CudaKernelNode*)           \
  X(cuGraphLaunch, void*, void*)                                                            \
  X(cuGraphExecDestroy, void*)                                                              \
  X(cuGraphDestroy, void*)

#define KILN_NVRTC(X)                                                              \
  X(nvrtcVersion, int*, int*)                                                      \
  X(nvrtcGetNumSupportedArchs, int*)                                               \
  X(nvrtcGetSupportedArchs, int*)                                                  \
  X(nvrtcCreateProgram, void**, const char*, const char*, int, const char* const*, \
    const char* const*)                                                            \
  X(nvrtcCompileProgram, void*, int, const char* const*)                           \
  X(nvrtcGetProgramLogSize, void*, size_t*)                                        \
  X(nvrtcGetProgramLog, void*, char*)                                              \
  X(nvrtcGetCUBINSize, void*, size_t*)                                             \
  X(nvrtcGetCUBIN, void*, char*)                                                   \
  X(nvrtcGetPTXSize, void*, size_t*)                                               \
  X(nvrtcGetPTX, void*, char*)                                                     \
  X(nvrtcDestroyProgram, void**)

#define KILN_CUBLAS(X)                                                                    \
  X(cublasLtCreate, void**)                                                               \
  X(cublasLtMatmulDescCreate, void**, int, int)                                           \
  X(cublasLtMatmulDescSetAttribute, void*, int, const void*, size_t)                      \
  X(cublasLtMatmulDescDestroy, void*)                                                     \
  X(cublasLtMatrixLayoutCreate, void**, int, uint64_t, uint64_t, int64_t)                 \
  X(cublasLtMatrixLayoutSetAttribute, void*, int, const void*, size_t)                    \
  X(cublasLtMatrixLayoutDestroy, void*)                                                   \
  X(cublasLtMatmulPreferenceCreate, void**)                                               \
  X(cublasLtMatmulPreferenceSetAttribute, void*, int, const void*, size_t)                \
  X(cublasLtMatmulPreferenceDestroy, void*)                                               \
  X(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, \
    kiln::CublasChoice*, int*)                                                            \
  X(cublasLtMatmul, void*, void*, const void*, const void*, void*, const void*, void*,    \
    const void*, const void*, void*, void*, void*, const void*, void*, size_t, void*)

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

struct CudaLaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct CudaLaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  const CudaLaunchAttribute* attributes;
  unsigned attribute_count;
};

struct CudaPoolProperties {
  int allocation_type = 1;  // pinned
  int handle_types = 0;
  int location_type = 1;  // a device
  int device = 0;
  std::array<uint64_t, 9> unused{};
};

struct CublasChoice {
  std::array<uint64_t, 8> algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  std::array<int, 4> reserved;
};

// X(our name, the header's, value)
#define KILN_CUBLAS_CONSTANTS(X)                                      \
  X(kF32, CUDA_R_32F, 0)                                              \
  X(kF16, CUDA_R_16F, 2)                                              \
  X(kBF16, CUDA_R_16BF, 14)                                           \
  X(kComputeF32, CUBLAS_COMPUTE_32F, 68)                              \
  X(kComputeTf32, CUBLAS_COMPUTE_32F_FAST_TF32, 77)                   \
  X(kTransposesA, CUBLASLT_MATMUL_DESC_TRANSA, 3)                     \
  X(kTransposesB, CUBLASLT_MATMUL_DESC_TRANSB, 4)                     \
  X(kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                      \
  X(kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)               \
  X(kAddsBias, CUBLASLT_EPILOGUE_BIAS, 4)                             \
  X(kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)               \
  X(kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)     \
  X(kWorkspaceBytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)     \
  X(kReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3) \
  X(kReducesInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2) \
  X(kAlignmentOfA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)     \
  X(kAlignmentOfD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)

namespace cublas {
#define KILN_DEFINE_CONSTANT(ours, theirs, value) inline constexpr int ours = value;
KILN_CUBLAS_CONSTANTS(KILN_DEFINE_CONSTANT)
#undef KILN_DEFINE_CONSTANT
}  // namespace cublas

inline constexpr unsigned kCudaStreamNonBlocking = 1;
inline constexpr int kCudaCaptureRelaxed = 2;
inline constexpr uintptr_t kCudaStreamPerThread = 2;
inline constexpr unsigned kCudaReplacesDependencies = 1;
inline constexpr int kCudaStartsEarly = 6;
inline constexpr int kCudaMostSharedBytes = 8;
inline constexpr int kCudaMapOf16Bits = 1;
inline constexpr int kCudaMapShuffles128Bytes = 3;
inline constexpr int kCudaMapFetches256Bytes = 3;
inline constexpr int kCudaPoolReleaseThreshold = 4;
inline constexpr int kCudaMultiprocessorCount = 16;
inline constexpr int kCudaComputeCapabilityMajor = 75;
inline constexpr int kCudaComputeCapabilityMinor = 76;

}  // namespace kiln
