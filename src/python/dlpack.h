// The parts of DLPack 1's C interface through which tensors and streams cross to and from PyTorch.
#pragma once

#include <cstdint>

namespace kiln::dlpack {

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kCuda = 2;

enum class TypeCode : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6
};

struct Type {
  TypeCode code;
  uint8_t bits;
  uint16_t lanes = 1;
  bool operator==(const Type&) const = default;
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  Type type;
  int64_t* sizes;
  int64_t* strides;
  uint64_t byte_offset;
};

struct Version {
  uint32_t major;
  uint32_t minor;
};

struct ManagedTensor {
  Version version;
  void* owner;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// Each function returns 0, or else sets a Python exception.
struct ExchangeApi {
  Version version;
  ExchangeApi* previous;
  void* allocator;
  void* managed_from_object;
  int (*managed_to_object)(ManagedTensor* tensor, void** object);
  int (*describe_object)(void* object, Tensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

}  // namespace kiln::dlpack
