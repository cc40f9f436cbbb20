// Tests the C prelude of generated CPU kernels, through vector_math_shim.c.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <limits>
#include <numbers>
#include <numeric>
#include <ostream>
#include <random>
#include <vector>

extern "C" {
using MapFloats = void(const float* x, float* out, int count);
MapFloats shim_exp_f32, shim_expm1_f32, shim_log_f32, shim_log1p_f32, shim_tanh_f32, shim_erf_f32,
    shim_sin_f32, shim_cos_f32, shim_exp2_f32, shim_log2_f32, shim_asin_f32, shim_acos_f32,
    shim_atan_f32, shim_vround_bf16, shim_vround_f16;
void shim_atan2_f32(const float* y, const float* x, float* out, int count);

using Widen = float(uint16_t half);
using Narrow = uint16_t(float x);
using Round = float(float x);
using LoadHalves = void(const uint16_t* from, float* out, int count);
using StoreHalves = void(const float* x, uint16_t* to, int count);
Widen shim_widen_bf16, shim_widen_f16;
Narrow shim_narrow_bf16, shim_narrow_f16;
Round shim_round_bf16, shim_round_f16;
LoadHalves shim_load_bf16, shim_load_f16;
StoreHalves shim_store_bf16, shim_store_f16;

using Select = void(const int32_t* mask, const void* if_true, const void* if_false, void* out);
Select shim_select_i8, shim_select_u8, shim_select_i16, shim_select_u16, shim_select_i32,
    shim_select_i64, shim_select_f32, shim_select_f64;

void shim_arithmetic_f32(const float* a, const float* b, const float* c, float* out, int count);
void shim_arithmetic_f64(const double* a, const double* b, const double* c, double* out, int count);
int shim_lanes();
void shim_lane_numbers(int32_t* out);
int shim_all_lanes(const int32_t* mask);
int shim_any_lane(const int32_t* mask);
void shim_load_bool(const uint8_t* from, int32_t* mask);
void shim_store_bool(const int32_t* mask, uint8_t* to);
void shim_transpose(const void* from, long long stride, void* tile);
}

namespace kiln {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename T>
bool same_value(T a, T b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

template <typename T>
int count_of(const std::vector<T>& values) {
  return static_cast<int>(values.size());
}

template <typename T>
void pad_to_whole_vectors(std::vector<T>& values) {
  while (count_of(values) % shim_lanes() != 0) values.push_back(0);
}

std::vector<float> map_floats(MapFloats* function, const std::vector<float>& inputs) {
  std::vector<float> results(inputs.size());
  function(inputs.data(), results.data(), count_of(inputs));
  return results;
}

// Adds both signs of every float within `reach` bit patterns of `centre`.
void add_neighbours(std::vector<float>& values, float centre, int reach) {
  for (int step = -reach; step <= reach; ++step) {
    const float value = std::bit_cast<float>(std::bit_cast<int32_t>(centre) + step);
    values.insert(values.end(), {value, -value});
  }
}

std::vector<float> every_nth_float(uint32_t stride) {
  std::vector<float> values;
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += stride) {
    values.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  return values;
}

std::vector<float> math_inputs(uint32_t stride) {
  std::vector<float> values = every_nth_float(stride);
  // Where a result overflows, underflows or saturates, and where a function changes its method.
  for (float edge : {0.0f,      0.5f,        128.0f,      150.0f,      151.0f,      0x1p-126f,
                     0x1p-25f,  0.29289323f, 0.34657359f, 0.41421357f, 0.70710677f, 0.875f,
                     1.0f,      1.4142135f,  4.0f,        10.0f,       20.0f,       87.33655f,
                     88.72284f, 89.0f,       103.97208f,  104.0f,      0x1p20f,     kInfinity}) {
    add_neighbours(values, edge, 16);
  }
  // Reducing an angle cancels the most bits next to a multiple of pi/2.
  for (int turns = 1; turns < 700'000; turns += 1 + turns / 1000) {
    add_neighbours(values, static_cast<float>(turns * std::numbers::pi / 2), 0);
  }
  pad_to_whole_vectors(values);
  return values;
}

// A NaN, an infinity, an exact zero and the sign must match, or the error is infinite.
double ulp_error(float actual, double exact) {
  const float rounded = static_cast<float>(exact);
  if (!std::isfinite(rounded) || !std::isfinite(actual) || exact == 0) {
    return same_value(actual, rounded) ? 0 : HUGE_VAL;
  }
  if (std::signbit(actual) != std::signbit(exact)) return HUGE_VAL;
  return std::ldexp(std::abs(actual - exact), 23 - std::max(std::ilogb(exact), -126));
}

struct MathFunction {
  const char* name;
  MapFloats* vectorised;
  double (*exact)(double);
  double ulps = 2;
};

void PrintTo(const MathFunction& function, std::ostream* out) { *out << function.name; }

class VectorMathTest : public testing::TestWithParam<MathFunction> {};

TEST_P(VectorMathTest, StaysWithinItsBound) {
  const std::vector<float> inputs = math_inputs(4099);
  const std::vector<float> results = map_floats(GetParam().vectorised, inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    ASSERT_LE(ulp_error(results[i], GetParam().exact(inputs[i])), GetParam().ulps)
        << std::hexfloat << inputs[i] << " gives " << results[i];
  }
}

TEST_P(VectorMathTest, IgnoresNeighbouringLanes) {
  const std::vector<float> inputs = math_inputs(100'003);
  std::vector<size_t> order(inputs.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(1));
  std::vector<float> shuffled;
  shuffled.reserve(order.size());
  for (size_t source : order) shuffled.push_back(inputs[source]);

  const std::vector<float> expected = map_floats(GetParam().vectorised, inputs);
  const std::vector<float> results = map_floats(GetParam().vectorised, shuffled);
  for (size_t i = 0; i < order.size(); ++i) {
    ASSERT_EQ(std::bit_cast<uint32_t>(results[i]), std::bit_cast<uint32_t>(expected[order[i]]))
        << std::hexfloat << shuffled[i];
  }
}

INSTANTIATE_TEST_SUITE_P(Prelude, VectorMathTest,
                         testing::Values(MathFunction{"exp", shim_exp_f32, std::exp},
                                         MathFunction{"expm1", shim_expm1_f32, std::expm1},
                                         MathFunction{"log", shim_log_f32, std::log},
                                         MathFunction{"log1p", shim_log1p_f32, std::log1p},
                                         MathFunction{"tanh", shim_tanh_f32, std::tanh},
                                         MathFunction{"erf", shim_erf_f32, std::erf},
                                         MathFunction{"sin", shim_sin_f32, std::sin},
                                         MathFunction{"cos", shim_cos_f32, std::cos},
                                         MathFunction{"exp2", shim_exp2_f32, std::exp2},
                                         MathFunction{"log2", shim_log2_f32, std::log2},
                                         MathFunction{"asin", shim_asin_f32, std::asin, 3},
                                         MathFunction{"acos", shim_acos_f32, std::acos},
                                         MathFunction{"atan", shim_atan_f32, std::atan}),
                         testing::PrintToStringParamName());

TEST(VectorMath, PowersOfTwoAreExact) {
  std::vector<float> exponents;
  for (int n = -149; n < 128; ++n) exponents.push_back(static_cast<float>(n));
  pad_to_whole_vectors(exponents);
  const std::vector<float> powers = map_floats(shim_exp2_f32, exponents);
  for (size_t i = 0; i < powers.size(); ++i) ASSERT_EQ(powers[i], std::exp2(exponents[i]));
  EXPECT_EQ(map_floats(shim_log2_f32, powers), exponents);
}

TEST(VectorMath, Atan2FindsEveryQuadrant) {
  std::vector<float> ys = every_nth_float(9'000'011);
  for (const float edge : {0.0f, 1.0f, 3.0f, kInfinity}) add_neighbours(ys, edge, 1);
  pad_to_whole_vectors(ys);
  std::vector<float> results(ys.size());
  for (const float x : ys) {
    shim_atan2_f32(ys.data(), std::vector(ys.size(), x).data(), results.data(), count_of(ys));
    for (size_t i = 0; i < ys.size(); ++i) {
      ASSERT_LE(ulp_error(results[i], std::atan2(double{ys[i]}, double{x})), 3.0)
          << std::hexfloat << ys[i] << ", " << x << " gives " << results[i];
    }
  }
}

// A 16-bit float format: its definition in plain arithmetic, and the prelude's version of it.
struct HalfFormat {
  const char* name;
  int fraction_bits;
  Widen* widen;
  Narrow* narrow;
  Round* round;
  LoadHalves* load;
  StoreHalves* store;
  MapFloats* vround;

  int bias() const { return (1 << (14 - fraction_bits)) - 1; }

  float decode(uint16_t half) const {
    const int exponent = (half & 0x7fff) >> fraction_bits;
    const int fraction = half & ((1 << fraction_bits) - 1);
    const int significand = exponent == 0 ? fraction : fraction + (1 << fraction_bits);
    float magnitude =
        std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias() - fraction_bits);
    if (exponent == 2 * bias() + 1) magnitude = fraction == 0 ? kInfinity : std::nanf("");
    return half & 0x8000 ? -magnitude : magnitude;
  }

  float nearest(float x) const {
    if (!std::isfinite(x)) return x;
    const double spacing = std::ldexp(1.0, std::max(std::ilogb(x), 1 - bias()) - fraction_bits);
    const double rounded = std::nearbyint(x / spacing) * spacing;
    const bool overflows = std::ilogb(rounded) > bias();
    return overflows ? std::copysign(kInfinity, x) : static_cast<float>(rounded);
  }
};

void PrintTo(const HalfFormat& format, std::ostream* out) { *out << format.name; }

class VectorHalfTest : public testing::TestWithParam<HalfFormat> {
 protected:
  static std::vector<uint16_t> every_half() {
    std::vector<uint16_t> halves(1 << 16);
    std::iota(halves.begin(), halves.end(), 0);
    return halves;
  }
};

TEST_P(VectorHalfTest, WidensEveryValue) {
  const HalfFormat& format = GetParam();
  const std::vector<uint16_t> halves = every_half();
  std::vector<float> loaded(halves.size());
  format.load(halves.data(), loaded.data(), count_of(halves));
  for (uint16_t half : halves) {
    ASSERT_PRED2(same_value<float>, format.widen(half), format.decode(half)) << half;
    ASSERT_PRED2(same_value<float>, loaded[half], format.decode(half)) << half;
  }
}

TEST_P(VectorHalfTest, NarrowsEveryValue) {
  const HalfFormat& format = GetParam();
  std::vector<float> values;
  for (uint16_t half : every_half()) values.push_back(format.decode(half));
  for (uint32_t nan : {0x7f800001u, 0xff800100u, 0x7fffffffu, 0xffffffffu}) {
    values.push_back(std::bit_cast<float>(nan));
  }
  pad_to_whole_vectors(values);
  std::vector<uint16_t> stored(values.size());
  format.store(values.data(), stored.data(), count_of(values));
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_PRED2(same_value<float>, format.decode(stored[i]), values[i]);
    ASSERT_EQ(format.narrow(values[i]), stored[i]) << values[i];
  }
}

TEST_P(VectorHalfTest, RoundsToNearestEven) {
  const HalfFormat& format = GetParam();
  std::vector<float> values = every_nth_float(65'537);
  for (uint16_t half = 0; std::isfinite(format.decode(half)); ++half) {
    const double below = format.decode(half);
    const double above = std::min<double>(format.decode(half + 1), std::ldexp(2.0, format.bias()));
    add_neighbours(values, static_cast<float>(below), 1);
    add_neighbours(values, static_cast<float>((below + above) / 2), 1);
  }
  add_neighbours(values, kInfinity, 1);
  pad_to_whole_vectors(values);
  const std::vector<float> rounded = map_floats(format.vround, values);
  for (size_t i = 0; i < values.size(); ++i) {
    const float expected = format.nearest(values[i]);
    ASSERT_PRED2(same_value<float>, rounded[i], expected) << std::hexfloat << values[i];
    ASSERT_PRED2(same_value<float>, format.round(values[i]), expected)
        << std::hexfloat << values[i];
  }
}

INSTANTIATE_TEST_SUITE_P(
    Prelude, VectorHalfTest,
    testing::Values(HalfFormat{"bf16", 7, shim_widen_bf16, shim_narrow_bf16, shim_round_bf16,
                               shim_load_bf16, shim_store_bf16, shim_vround_bf16},
                    HalfFormat{"f16", 10, shim_widen_f16, shim_narrow_f16, shim_round_f16,
                               shim_load_f16, shim_store_f16, shim_vround_f16}),
    testing::PrintToStringParamName());

template <typename T>
void check_arithmetic(void (*arithmetic)(const T*, const T*, const T*, T*, int)) {
  using Limits = std::numeric_limits<T>;
  std::vector<T> samples;
  // (1 + epsilon) (1 - epsilon) - 1 is zero unless the multiply-add is fused.
  for (T x : {T(0), Limits::denorm_min(), T(0.3), T(0.5), 1 - Limits::epsilon(), T(1),
              1 + Limits::epsilon(), T(1.5), T(2.5), T(8388607.5), T(1e20), Limits::max(),
              Limits::infinity(), Limits::quiet_NaN()}) {
    samples.insert(samples.end(), {x, -x});
  }
  std::vector<T> a, b, c;
  for (T z : samples) {
    for (T y : samples) {
      // An odd run, so that every sample visits every lane.
      a.insert(a.end(), samples.begin(), samples.end());
      a.push_back(0);
      b.resize(a.size(), y);
      c.resize(a.size(), z);
    }
  }
  for (std::vector<T>* operand : {&a, &b, &c}) pad_to_whole_vectors(*operand);

  const char* const names[] = {"fma",  "sqrt", "floor", "ceil", "trunc",
                               "rint", "abs",  "max",   "min",  "splat"};
  std::vector<T> results(std::size(names) * a.size());
  arithmetic(a.data(), b.data(), c.data(), results.data(), count_of(a));
  for (int i = 0; i < count_of(a); ++i) {
    const T x = a[i], y = b[i];
    const T expected[] = {std::fma(x, y, c[i]),
                          std::sqrt(x),
                          std::floor(x),
                          std::ceil(x),
                          std::trunc(x),
                          std::nearbyint(x),
                          std::abs(x),
                          std::isnan(x) || x > y ? x : y,
                          std::isnan(x) || x < y ? x : y,
                          a[i - i % shim_lanes()]};
    for (size_t k = 0; k < std::size(names); ++k) {
      ASSERT_PRED2(same_value<T>, results[k * a.size() + i], expected[k])
          << names[k] << " of " << x << ", " << y << ", " << c[i];
    }
  }
}

TEST(VectorTest, Float32ArithmeticMatchesScalars) { check_arithmetic(shim_arithmetic_f32); }
TEST(VectorTest, Float64ArithmeticMatchesScalars) { check_arithmetic(shim_arithmetic_f64); }

std::vector<std::vector<int32_t>> every_mask() {
  std::vector<std::vector<int32_t>> masks(1 << shim_lanes());
  for (int bits = 0; bits < count_of(masks); ++bits) {
    for (int lane = 0; lane < shim_lanes(); ++lane) masks[bits].push_back(-(bits >> lane & 1));
  }
  return masks;
}

TEST(VectorTest, NumbersLanesFromZero) {
  std::vector<int32_t> numbers(shim_lanes());
  shim_lane_numbers(numbers.data());
  for (int lane = 0; lane < shim_lanes(); ++lane) EXPECT_EQ(numbers[lane], lane);
}

TEST(VectorTest, ReducesEveryMask) {
  for (const auto& mask : every_mask()) {
    const auto set_lanes = std::count(mask.begin(), mask.end(), -1);
    ASSERT_EQ(shim_all_lanes(mask.data()), set_lanes == shim_lanes());
    ASSERT_EQ(shim_any_lane(mask.data()), set_lanes > 0);
  }
}

TEST(VectorTest, SelectsWholeLanesOfEveryType) {
  const struct {
    Select* select;
    int lane_bytes;
  } types[] = {{shim_select_i8, 1},  {shim_select_u8, 1},  {shim_select_i16, 2},
               {shim_select_u16, 2}, {shim_select_i32, 4}, {shim_select_f32, 4},
               {shim_select_i64, 8}, {shim_select_f64, 8}};
  const auto masks = every_mask();
  for (const auto& [select, lane_bytes] : types) {
    const int bytes = lane_bytes * shim_lanes();
    std::vector<uint8_t> if_true(bytes), if_false(bytes), expected(bytes), result(bytes);
    std::iota(if_true.begin(), if_true.end(), 0);
    std::iota(if_false.rbegin(), if_false.rend(), 128);
    for (const auto& mask : masks) {
      for (int i = 0; i < bytes; ++i) expected[i] = mask[i / lane_bytes] ? if_true[i] : if_false[i];
      select(mask.data(), if_true.data(), if_false.data(), result.data());
      ASSERT_EQ(result, expected);
    }
  }
}

TEST(VectorTest, LoadsAnyNonzeroByteAsTrue) {
  std::vector<uint8_t> bytes(256 + 2 * shim_lanes());
  std::iota(bytes.begin(), bytes.end(), 0);
  std::vector<int32_t> mask(shim_lanes());
  for (int start = 0; start <= 256; ++start) {
    shim_load_bool(&bytes[start], mask.data());
    for (int lane = 0; lane < shim_lanes(); ++lane)
      ASSERT_EQ(mask[lane], bytes[start + lane] ? -1 : 0);
  }
}

TEST(VectorTest, StoresOneByteForEachBoolean) {
  constexpr uint8_t kUntouched = 0xaa;
  for (const auto& mask : every_mask()) {
    std::vector<uint8_t> bytes(shim_lanes() + 32, kUntouched);
    std::vector<uint8_t> expected = bytes;
    for (int lane = 0; lane < shim_lanes(); ++lane) expected[1 + lane] = mask[lane] != 0;
    shim_store_bool(mask.data(), &bytes[1]);
    ASSERT_EQ(bytes, expected);
  }
}

TEST(VectorTest, TransposesBitForBit) {
  const int lanes = shim_lanes();
  for (int stride : {lanes, lanes + 3, 0}) {
    std::vector<uint32_t> from(lanes * stride + lanes), tile(lanes * lanes);
    std::iota(from.begin(), from.end(),
              0x7f800001u);  // Signalling NaNs, which arithmetic would alter.
    shim_transpose(from.data(), stride, tile.data());
    for (int row = 0; row < lanes; ++row) {
      for (int column = 0; column < lanes; ++column) {
        ASSERT_EQ(tile[column * lanes + row], from[row * stride + column]);
      }
    }
  }
}

}  // namespace
}  // namespace kiln
