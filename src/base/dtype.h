// Element types and devices.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/text.h"

namespace kiln {

// kOpaque is whatever only the host understands: complex or sparse tensors, tokens, objects.
enum class DType : uint8_t { kBool, kU8, kI8, kI16, kI32, kI64, kF16, kBF16, kF32, kF64, kOpaque };

struct DTypeTraits {
  std::string_view name;
  int bytes;
  int64_t lowest = 0;  // of an integer type
  int64_t highest = 0;
};

inline constexpr std::array<DTypeTraits, 11> kDTypes{{
    {"bool", 1, 0, 1},
    {"u8", 1, 0, UINT8_MAX},
    {"i8", 1, INT8_MIN, INT8_MAX},
    {"i16", 2, INT16_MIN, INT16_MAX},
    {"i32", 4, INT32_MIN, INT32_MAX},
    {"i64", 8, INT64_MIN, INT64_MAX},
    {"f16", 2},
    {"bf16", 2},
    {"f32", 4},
    {"f64", 8},
    {"opaque", 0},
}};

constexpr const DTypeTraits& traits(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }
constexpr int bytes_of(DType dtype) { return traits(dtype).bytes; }
constexpr bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }
constexpr bool is_float(DType dtype) { return dtype >= DType::kF16 && dtype <= DType::kF64; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::kU8 && dtype <= DType::kI64; }

// Arithmetic on 16-bit floats happens in float32.
constexpr DType math_type(DType dtype) { return is_half(dtype) ? DType::kF32 : dtype; }

inline void append(std::string& out, DType dtype) { out += traits(dtype).name; }

struct Device {
  int cuda_index = -1;  // negative for the CPU

  bool is_cuda() const { return cuda_index >= 0; }
  auto operator<=>(const Device&) const = default;
};

inline void append(std::string& out, Device device) {
  out += device.is_cuda() ? cat("cuda:", device.cuda_index) : "cpu";
}

}  // namespace kiln
