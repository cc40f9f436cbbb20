/* The DLPack types that Kiln's C API uses. To use DLPack's own header too, include that first. */
#ifndef KILN_DLPACK_H_
#define KILN_DLPACK_H_

#ifndef DLPACK_DLPACK_H_

#include <stdint.h>

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C */

typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLLastDeviceType = INT32_MAX } DLDeviceType;
typedef enum {
  kDLInt = 0,
  kDLUInt = 1,
  kDLFloat = 2,
  kDLBfloat = 4,
  kDLComplex = 5,
  kDLBool = 6,
  kDLFloat8_e4m3fn = 10,
  kDLFloat8_e5m2 = 12
} DLDataTypeCode;

typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;

typedef struct {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} DLDataType;

typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides; /* in elements; null for a contiguous tensor */
  uint64_t byte_offset;
} DLTensor;

typedef struct DLManagedTensor {
  DLTensor dl_tensor;
  void* manager_ctx;
  void (*deleter)(struct DLManagedTensor* self);
} DLManagedTensor;

/* NOLINTEND(modernize-use-using, performance-enum-size) */

#endif
#endif
