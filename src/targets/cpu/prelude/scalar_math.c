// Scalar math for the CPU. Where there is a vector version, it serves single values too, so that
// an element's result does not depend on whether it falls in a loop's tail.

#define KILN_INLINE static inline

#define KILN_THROUGH_VECTOR(name) \
  KILN_INLINE f32 name##_f32(f32 x) { return v##name##_f32(splat_f32(x))[0]; }

KILN_THROUGH_VECTOR(exp)
KILN_THROUGH_VECTOR(expm1)
KILN_THROUGH_VECTOR(log)
KILN_THROUGH_VECTOR(log1p)
KILN_THROUGH_VECTOR(tanh)
KILN_THROUGH_VECTOR(erf)
KILN_THROUGH_VECTOR(sin)
KILN_THROUGH_VECTOR(cos)
KILN_THROUGH_VECTOR(exp2)
KILN_THROUGH_VECTOR(log2)
KILN_THROUGH_VECTOR(asin)
KILN_THROUGH_VECTOR(acos)
KILN_THROUGH_VECTOR(atan)
KILN_INLINE f32 atan2_f32(f32 y, f32 x) { return vatan2_f32(splat_f32(y), splat_f32(x))[0]; }

#define KILN_DEFINE_SCALAR(T, Bits, suffix)                                   \
  KILN_INLINE T max_##T(T a, T b) { return a != a || a > b ? a : b; }         \
  KILN_INLINE T min_##T(T a, T b) { return a != a || a < b ? a : b; }         \
  KILN_INLINE T rsqrt_##T(T x) { return 1 / __builtin_sqrt##suffix(x); }      \
  KILN_INLINE v##T vrsqrt_##T(v##T x) { return splat_##T(1) / vsqrt_##T(x); } \
  KILN_INLINE T T##_from_bits(Bits bits) {                                    \
    return (union {                                                           \
             Bits bits;                                                       \
             T value;                                                         \
           }){bits}                                                           \
        .value;                                                               \
  }

KILN_DEFINE_SCALAR(f32, u32, f)
KILN_DEFINE_SCALAR(f64, u64, )
