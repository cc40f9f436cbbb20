// Element types and devices.
#pragma once

#include <array>
#include <cfloat>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/scanner.h"
#include "base/text.h"

namespace kiln {

// The values are DLPack's type codes, which packages and the C API also use.
enum class Encoding : uint8_t {
  kSigned = 0,
  kUnsigned = 1,
  kFloat = 2,
  kOpaque = 3,
  kBrainFloat = 4,
  kBool = 6,
  kFloat8E4M3 = 10,  // which has no infinity
  kFloat8E5M2 = 12,
};

// Says which numbers a floating-point type holds. Its exponents count as std::frexp does.
struct FloatFormat {
  int digits = 0;  // of the significand, in base two; other types have none
  int least_normal_exponent = 0;
  double largest = 0;
};

struct DTypeTraits {
  std::string_view name;  // in printed IR and in generated code
  std::string_view torch_name;
  Encoding encoding;
  int bits;
  FloatFormat format;
};

// X(enumerator, name, PyTorch's name, encoding, bits, a float's format).
// kOpaque is whatever only the host understands: complex or sparse tensors, tokens, objects.
#define KILN_DTYPES(X)                                                 \
  X(kBool, "bool", "bool", kBool, 8, {})                               \
  X(kU8, "u8", "uint8", kUnsigned, 8, {})                              \
  X(kI8, "i8", "int8", kSigned, 8, {})                                 \
  X(kI16, "i16", "int16", kSigned, 16, {})                             \
  X(kI32, "i32", "int32", kSigned, 32, {})                             \
  X(kI64, "i64", "int64", kSigned, 64, {})                             \
  X(kF8E4M3, "f8e4m3", "float8_e4m3fn", kFloat8E4M3, 8, {4, -5, 448})  \
  X(kF8E5M2, "f8e5m2", "float8_e5m2", kFloat8E5M2, 8, {3, -13, 57344}) \
  X(kF16, "f16", "float16", kFloat, 16, {11, -13, 65504})              \
  X(kBF16, "bf16", "bfloat16", kBrainFloat, 16, {8, -125, 0x1.fep127}) \
  X(kF32, "f32", "float32", kFloat, 32, {24, -125, FLT_MAX})           \
  X(kF64, "f64", "float64", kFloat, 64, {53, -1021, DBL_MAX})          \
  X(kOpaque, "opaque", "opaque", kOpaque, 0, {})

enum class DType : uint8_t {
#define KILN_ENUMERATOR(enumerator, ...) enumerator,
  KILN_DTYPES(KILN_ENUMERATOR)
#undef KILN_ENUMERATOR
};

inline constexpr std::array kDTypes{
#define KILN_ROW(enumerator, name, torch_name, encoding, ...) \
  DTypeTraits{name, torch_name, Encoding::encoding, __VA_ARGS__},
    KILN_DTYPES(KILN_ROW)
#undef KILN_ROW
};

constexpr const DTypeTraits& traits(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }
constexpr int bits_in(DType dtype) { return traits(dtype).bits; }
constexpr int bytes_of(DType dtype) { return bits_in(dtype) / 8; }
constexpr bool is_float(DType dtype) { return traits(dtype).format.digits != 0; }
constexpr bool is_half(DType dtype) { return is_float(dtype) && bits_in(dtype) == 16; }
constexpr bool is_float8(DType dtype) { return is_float(dtype) && bits_in(dtype) == 8; }
constexpr bool is_narrow_float(DType dtype) { return is_half(dtype) || is_float8(dtype); }
constexpr bool is_signed_integer(DType dtype) {
  return traits(dtype).encoding == Encoding::kSigned;
}
constexpr bool is_integer(DType dtype) {
  return is_signed_integer(dtype) || traits(dtype).encoding == Encoding::kUnsigned;
}

// These two give the range of an integer type, or of bool.
constexpr int64_t highest(DType dtype) {
  if (dtype == DType::kBool) return 1;
  return INT64_MAX >> (64 - bits_in(dtype) - (is_signed_integer(dtype) ? 0 : 1));
}
constexpr int64_t lowest(DType dtype) { return is_signed_integer(dtype) ? -highest(dtype) - 1 : 0; }

// Arithmetic on narrower floats happens in float32.
constexpr DType math_type(DType dtype) { return is_narrow_float(dtype) ? DType::kF32 : dtype; }

// Gives kOpaque for a type that the table lacks.
constexpr DType dtype_of(Encoding encoding, int bits) {
  for (size_t row = 0; row < kDTypes.size(); ++row) {
    if (kDTypes[row].encoding == encoding && kDTypes[row].bits == bits)
      return static_cast<DType>(row);
  }
  return DType::kOpaque;
}

inline void append(std::string& out, DType dtype) { out += traits(dtype).name; }

struct Device {
  int cuda_index = -1;  // negative for the CPU

  bool is_cuda() const { return cuda_index >= 0; }
  // Whether it is the processor that runs the program's steps, and holds its numbers.
  bool is_host() const { return !is_cuda(); }
  auto operator<=>(const Device&) const = default;
};

inline void append(std::string& out, Device device) {
  out += device.is_cuda() ? cat("cuda:", device.cuda_index) : "cpu";
}

inline Device parse_device(Scanner& in) {
  return in.accept("cpu") ? Device() : Device{static_cast<int>(in.integer_after("cuda:"))};
}

}  // namespace kiln
