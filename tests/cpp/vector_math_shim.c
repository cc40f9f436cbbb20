// Applies the CPU prelude, which is C, to arrays for vector_math_test.cpp. Each count is a multiple
// of the lane count. Define KILN_LANES to test a width other than the machine's widest.

#ifndef KILN_LANES
#if defined(__AVX512F__)
#define KILN_LANES 16
#elif defined(__AVX2__)
#define KILN_LANES 8
#else
#define KILN_LANES 4
#endif
#endif

#include "targets/cpu/prelude/vector.c"
#include "targets/cpu/prelude/vector_math.c"

#define EACH_VECTOR(i) for (int i = 0; i < count; i += KILN_LANES)

int shim_lanes(void) { return KILN_LANES; }

#define UNARY(name, T)                                                 \
  void shim_##name##_##T(const T* x, T* out, int count) {              \
    EACH_VECTOR(i) store_##T(out + i, v##name##_##T(load_##T(x + i))); \
  }

UNARY(exp, f32)
UNARY(expm1, f32)
UNARY(log, f32)
UNARY(log1p, f32)
UNARY(tanh, f32)
UNARY(erf, f32)
UNARY(sin, f32)
UNARY(cos, f32)
UNARY(exp2, f32)
UNARY(log2, f32)
UNARY(asin, f32)
UNARY(acos, f32)
UNARY(atan, f32)

void shim_atan2_f32(const f32* y, const f32* x, f32* out, int count) {
  EACH_VECTOR(i) store_f32(out + i, vatan2_f32(load_f32(y + i), load_f32(x + i)));
}

// Writes one run of `count` results for each operation.
#define ARITHMETIC(T)                                                                     \
  void shim_arithmetic_##T(const T* a, const T* b, const T* c, T* out, int count) {       \
    EACH_VECTOR(i) {                                                                      \
      v##T x = load_##T(a + i), y = load_##T(b + i), z = load_##T(c + i);                 \
      v##T results[] = {vfma_##T(x, y, z), vsqrt_##T(x),   vfloor_##T(x), vceil_##T(x),   \
                        vtrunc_##T(x),     vrint_##T(x),   vabs_##T(x),   vmax_##T(x, y), \
                        vmin_##T(x, y),    splat_##T(a[i])};                              \
      for (u32 k = 0; k < sizeof results / sizeof x; ++k)                                 \
        store_##T(out + k * count + i, results[k]);                                       \
    }                                                                                     \
  }

ARITHMETIC(f32)
ARITHMETIC(f64)

#define HALF(H)                                                     \
  f32 shim_widen_##H(u16 half) { return widen_##H(half); }          \
  u16 shim_narrow_##H(f32 x) { return narrow_##H(x); }              \
  f32 shim_round_##H(f32 x) { return round_##H(x); }                \
  void shim_load_##H(const u16* from, f32* out, int count) {        \
    EACH_VECTOR(i) store_f32(out + i, load_##H(from + i));          \
  }                                                                 \
  void shim_store_##H(const f32* x, u16* to, int count) {           \
    EACH_VECTOR(i) store_##H(to + i, load_f32(x + i));              \
  }                                                                 \
  void shim_vround_##H(const f32* x, f32* out, int count) {         \
    EACH_VECTOR(i) store_f32(out + i, vround_##H(load_f32(x + i))); \
  }

HALF(bf16)
HALF(f16)

#define SELECT(T)                                                                               \
  void shim_select_##T(const i32* mask, const void* if_true, const void* if_false, void* out) { \
    store_##T(out, select_##T(load_i32(mask), load_##T(if_true), load_##T(if_false)));          \
  }

SELECT(i8)
SELECT(u8)
SELECT(i16)
SELECT(u16)
SELECT(i32)
SELECT(i64)
SELECT(f32)
SELECT(f64)

void shim_lane_numbers(i32* out) { store_i32(out, lane_numbers()); }
int shim_all_lanes(const i32* mask) { return all_lanes(load_i32(mask)); }
int shim_any_lane(const i32* mask) { return any_lane(load_i32(mask)); }
void shim_load_bool(const u8* from, i32* mask) { store_i32(mask, load_bool(from)); }
void shim_store_bool(const i32* mask, u8* to) { store_bool(to, load_i32(mask)); }
void shim_transpose(const void* from, i64 stride, void* tile) {
  transpose_f32(from, stride, KILN_LANES, tile, KILN_LANES);
}
