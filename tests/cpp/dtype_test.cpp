// What follows from the table of dtypes.
#include "base/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

#include "ir/scalar.h"
#include "kiln/dlpack.h"

namespace kiln {
namespace {

TEST(DTypes, HaveTheCodesOfTheCApi) {
  const auto find = [](int code, int bits) { return dtype_of(static_cast<Encoding>(code), bits); };
  EXPECT_EQ(find(kDLBool, 8), DType::kBool);
  EXPECT_EQ(find(kDLUInt, 8), DType::kU8);
  EXPECT_EQ(find(kDLInt, 8), DType::kI8);
  EXPECT_EQ(find(kDLFloat, 16), DType::kF16);
  EXPECT_EQ(find(kDLBfloat, 16), DType::kBF16);
  EXPECT_EQ(find(kDLFloat8_e4m3fn, 8), DType::kF8E4M3);
  EXPECT_EQ(find(kDLFloat8_e5m2, 8), DType::kF8E5M2);
  EXPECT_EQ(find(kDLComplex, 64), DType::kOpaque);
  EXPECT_EQ(find(kDLUInt, 16), DType::kOpaque);
}

template <typename Integer>
void expect_like(DType dtype) {
  EXPECT_EQ(lowest(dtype), std::numeric_limits<Integer>::min());
  EXPECT_EQ(highest(dtype), std::numeric_limits<Integer>::max());
  for (const int64_t value : {INT64_MIN, -40000L, -129L, -1L, 0L, 128L, 256L, INT64_MAX})
    EXPECT_EQ(ir::Scalar::of_integer(dtype, value).bits, static_cast<Integer>(value));
}

TEST(DTypes, IntegersWrapAsInC) {
  expect_like<uint8_t>(DType::kU8);
  expect_like<int8_t>(DType::kI8);
  expect_like<int16_t>(DType::kI16);
  expect_like<int32_t>(DType::kI32);
  expect_like<int64_t>(DType::kI64);
}

TEST(DTypes, FloatsRoundToTheirFormats) {
  const auto rounded = [](DType dtype, double x) { return ir::Scalar::of_real(dtype, x).real(); };
  EXPECT_EQ(rounded(DType::kF16, 65519), 65504);
  EXPECT_TRUE(std::isinf(rounded(DType::kF16, 65520)));
  EXPECT_EQ(rounded(DType::kF16, 0x1.8p-25), 0x1p-24);
  EXPECT_EQ(rounded(DType::kBF16, 257), 256);
  EXPECT_EQ(rounded(DType::kF32, 0.1), 0.1F);
  EXPECT_EQ(rounded(DType::kF64, 0.1), 0.1);
}

}  // namespace
}  // namespace kiln
