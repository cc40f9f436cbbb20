// Holds Kiln's declarations of the CUDA driver, NVRTC and cuBLASLt against the real headers.
#include "runtime/cuda_api.h"

#include <cublasLt.h>
#include <cuda.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <bit>
#include <string>
#include <type_traits>

namespace kiln {
namespace {

// How a value is passed: a star for each pointer but to an opaque type, and a number's size.
template <typename T>
std::string passing() {
  using Pointee = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (!std::is_pointer_v<T>) {
    return std::to_string(sizeof(T));
  } else if constexpr (std::is_void_v<Pointee> || std::is_class_v<Pointee>) {
    return "handle";
  } else {
    return passing<Pointee>() + '*';
  }
}

template <typename Result, typename... Parameters>
std::string passing(std::type_identity<Result (*)(Parameters...)> /*function*/) {
  return (passing<Result>() + ... + (' ' + passing<Parameters>()));
}

TEST(CudaApi, FunctionsTakeWhatTheHeadersSay) {
#define KILN_COMPARE(symbol, ...)                                \
  EXPECT_EQ(passing(std::type_identity<int (*)(__VA_ARGS__)>()), \
            passing(std::type_identity<decltype(&(symbol))>()))  \
      << #symbol;
  KILN_CUDA_DRIVER(KILN_COMPARE)
  KILN_CUDA_GRAPHS(KILN_COMPARE)
  KILN_NVRTC(KILN_COMPARE)
  KILN_CUBLAS(KILN_COMPARE)
}

TEST(CudaApi, ConstantsAndLayoutsAreTheHeaders) {
  EXPECT_EQ(kCudaMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_EQ(kCudaComputeCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(kCudaComputeCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_EQ(kCudaStreamNonBlocking, CU_STREAM_NON_BLOCKING);
#define KILN_COMPARE_CONSTANT(ours, theirs, value) EXPECT_EQ(cublas::ours, theirs);
  KILN_CUBLAS_CONSTANTS(KILN_COMPARE_CONSTANT)
  EXPECT_EQ(kCudaMostSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_EQ(kCudaMapOf16Bits, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  EXPECT_EQ(kCudaMapShuffles128Bytes, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_EQ(kCudaMapFetches256Bytes, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  EXPECT_EQ(kCudaCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(kCudaStreamPerThread, std::bit_cast<uintptr_t>(CU_STREAM_PER_THREAD));
  EXPECT_EQ(kCudaPoolReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  EXPECT_EQ(sizeof(CudaPoolProperties), sizeof(CUmemPoolProps));
  EXPECT_EQ(offsetof(CudaPoolProperties, device), offsetof(CUmemPoolProps, location.id));
  EXPECT_EQ(CudaPoolProperties().allocation_type, CU_MEM_ALLOCATION_TYPE_PINNED);
  EXPECT_EQ(CudaPoolProperties().location_type, CU_MEM_LOCATION_TYPE_DEVICE);
  EXPECT_EQ(kCudaReplacesDependencies, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
  EXPECT_EQ(kCudaStartsEarly, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  EXPECT_EQ(sizeof(CudaLaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(CudaLaunchAttribute, value),
            offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed));
  EXPECT_EQ(sizeof(CudaLaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(CudaLaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(CudaLaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(CublasChoice), sizeof(cublasLtMatmulHeuristicResult_t));
  EXPECT_EQ(sizeof(CudaKernelNode), sizeof(CUDA_KERNEL_NODE_PARAMS_v2));
  EXPECT_EQ(offsetof(CudaKernelNode, block), offsetof(CUDA_KERNEL_NODE_PARAMS_v2, blockDimX));
  EXPECT_EQ(offsetof(CudaKernelNode, parameters),
            offsetof(CUDA_KERNEL_NODE_PARAMS_v2, kernelParams));
}

}  // namespace
}  // namespace kiln
