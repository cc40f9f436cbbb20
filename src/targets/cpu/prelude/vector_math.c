// Elementary functions of vf32, within 4 ulp for every input. This text follows vector.c in a unit.
//
// A lane's result depends on that lane alone, and every KILN_LANES runs the same arithmetic, so a
// value does not depend on how its loop was vectorised. The polynomials and the split constants
// come from tools/fit_polynomials.py.

// Fused only where the hardware does it: libm's fmaf costs far more than the accuracy is worth.
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define KILN_HAS_FMA 1
#else
#define KILN_HAS_FMA 0
#endif

// These are macros because inlining dozens of small calls is much of a function's compile time.
#if KILN_AVX
#define KILN_MULTIPLY_ADD KILN_FMA_f32
#elif KILN_HAS_FMA
#define KILN_MULTIPLY_ADD vfma_f32
#else
#define KILN_MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif
#define KILN_CONSTANT(value) ((value) - (vf32){0})
#define KILN_HORNER(sum, x, coefficient) KILN_MULTIPLY_ADD(sum, x, KILN_CONSTANT(coefficient))

// Adding this rounds a small value to an integer, and leaves that integer in the sum's low bits.
#define KILN_ROUNDER 0x1.8p23f
#define KILN_EXPONENT_BIAS 127
#define KILN_LOG2_E 1.442695f
// The high part is short enough that its product with any exponent is exact.
#define KILN_LN2_HIGH 0.69314575f
#define KILN_LN2_LOW 1.4286068e-06f

// Keeps a NaN in x.
static inline vf32 kiln_at_most(vf32 x, f32 limit) {
#if KILN_AVX
  vf32 result;
  __asm__("vminps %2, %1, %0" : "=v"(result) : "v"(KILN_CONSTANT(limit)), "v"(x));
  return result;
#else
  return select_f32(x > limit, KILN_CONSTANT(limit), x);
#endif
}

static inline vf32 kiln_times_sign_of(vf32 value, vf32 x) {
  return (vf32)((vu32)value ^ ((vu32)x & 0x80000000));
}

#define KILN_EXP_ROUNDER (KILN_ROUNDER + 2 * KILN_EXPONENT_BIAS)

// 2^n exp(r), where `rounded` is n + KILN_EXP_ROUNDER. Lanes that give zero sit the arithmetic out:
// underflow is slow on many processors, and a masked softmax is full of it.
static inline vf32 kiln_exp_of_parts(vf32 rounded, vf32 r, vi32 vanishes) {
  vf32 p = KILN_HORNER(KILN_CONSTANT(0.0013820912f), r, 0.00836867f);
  p = KILN_HORNER(p, r, 0.041668262f);
  p = KILN_HORNER(p, r, 0.16666521f);
  p = KILN_HORNER(p, r, 0.49999994f);
  p = KILN_HORNER(p, r, 1.0f);
  p = KILN_HORNER(p, r, 1.0f);

  // 2^n may be out of range, so it is applied as two factors.
  vu32 first = (vu32)rounded >> 1 << 23;
  vu32 second = ((vu32)rounded << 23) - first;
  return (vf32)(~vanishes & (vi32)(p * (vf32)first * (vf32)second));
}

static inline vf32 vexp_f32(vf32 x) {
  vi32 vanishes = x < -104.0f;
  x = (vf32)(~vanishes & (vi32)kiln_at_most(x, 89.0f));

  // x = n ln 2 + r
  vf32 rounded = KILN_HORNER(x, KILN_CONSTANT(KILN_LOG2_E), KILN_EXP_ROUNDER);
  vf32 n = rounded - KILN_EXP_ROUNDER;
  vf32 r = KILN_MULTIPLY_ADD(n, KILN_CONSTANT(-KILN_LN2_HIGH), x);
  r = KILN_MULTIPLY_ADD(n, KILN_CONSTANT(-KILN_LN2_LOW), r);
  return kiln_exp_of_parts(rounded, r, vanishes);
}

static inline vf32 vexp2_f32(vf32 x) {
  vi32 vanishes = x < -151.0f;
  x = (vf32)(~vanishes & (vi32)kiln_at_most(x, 129.0f));
  vf32 rounded = x + KILN_EXP_ROUNDER;
  vf32 r = (x - (rounded - KILN_EXP_ROUNDER)) * (KILN_LN2_HIGH + KILN_LN2_LOW);
  return kiln_exp_of_parts(rounded, r, vanishes);
}

static inline vf32 vexpm1_f32(vf32 x) {
  vf32 bounded = -kiln_at_most(-kiln_at_most(x, 89.0f), 20.0f);

  // x = n ln 2 + high + low
  const f32 rounder = KILN_ROUNDER + (KILN_EXPONENT_BIAS - 1);
  vf32 rounded = KILN_HORNER(bounded, KILN_CONSTANT(KILN_LOG2_E), rounder);
  vf32 n = rounded - rounder;
  vf32 high = KILN_MULTIPLY_ADD(n, KILN_CONSTANT(-KILN_LN2_HIGH), bounded);
  vf32 low = n * -KILN_LN2_LOW;
  vf32 r = high + low;

  vf32 p = KILN_HORNER(KILN_CONSTANT(0.00019761783f), r, 0.0013932323f);
  p = KILN_HORNER(p, r, 0.008333546f);
  p = KILN_HORNER(p, r, 0.041666493f);
  p = KILN_HORNER(p, r, 0.16666666f);
  p = KILN_HORNER(p, r, 0.5f);
  vf32 tail = KILN_MULTIPLY_ADD(r * r, p, low);

  // The result is 2^n - 1 + 2^n (high + tail). Half of it is built, since 2^128 overflows.
  vf32 scale = (vf32)((vu32)rounded << 23);
  vf32 half = KILN_MULTIPLY_ADD(scale, tail, KILN_MULTIPLY_ADD(scale, high, scale - 0.5f));
  return select_f32(vabs_f32(x) > 0x1p-25f, half + half, x);
}

// 2^x for |x| < 126. It is coarser than vexp_f32, for callers that damp its error.
static inline vf32 kiln_rough_exp2(vf32 x) {
  const f32 rounder = KILN_ROUNDER + KILN_EXPONENT_BIAS;
  vf32 rounded = x + rounder;
  vf32 r = x - (rounded - rounder);
  vf32 p = KILN_HORNER(KILN_CONSTANT(0.0013269407f), r, 0.009671294f);
  p = KILN_HORNER(p, r, 0.055507112f);
  p = KILN_HORNER(p, r, 0.24022247f);
  p = KILN_HORNER(p, r, 0.693147f);
  p = KILN_HORNER(p, r, 1.0f);
  return p * (vf32)((vu32)rounded << 23);
}

static inline vf32 vtanh_f32(vf32 x) {
  vf32 a = kiln_at_most(vabs_f32(x), 10.0f);

  vf32 z = a * a;
  vf32 p = KILN_HORNER(KILN_CONSTANT(0.0013700905f), z, -0.007001334f);
  p = KILN_HORNER(p, z, 0.021015584f);
  p = KILN_HORNER(p, z, -0.053761054f);
  p = KILN_HORNER(p, z, 0.13330966f);
  p = KILN_HORNER(p, z, -0.33333242f);
  vf32 near_zero = KILN_MULTIPLY_ADD(p * z, a, a);

  vf32 near_one = 1.0f - 2.0f / (kiln_rough_exp2(a * (2 * KILN_LOG2_E)) + 1.0f);
  return kiln_times_sign_of(select_f32(a < 0.875f, near_zero, near_one), x);
}

static inline vf32 verf_f32(vf32 x) {
  vf32 a = kiln_at_most(vabs_f32(x), 4.0f);

  vf32 z = a * a;
  vf32 p = KILN_HORNER(KILN_CONSTANT(7.806903e-05f), z, -0.0007997853f);
  p = KILN_HORNER(p, z, 0.005187162f);
  p = KILN_HORNER(p, z, -0.026853347f);
  p = KILN_HORNER(p, z, 0.11283579f);
  p = KILN_HORNER(p, z, -0.37612626f);
  p = KILN_HORNER(p, z, 0.12837917f);
  vf32 near_zero = KILN_MULTIPLY_ADD(p, a, a);

  vf32 d = a - 1.0f;
  vf32 log2_erfc = KILN_HORNER(KILN_CONSTANT(0.00018170332f), d, -0.0023299525f);
  log2_erfc = KILN_HORNER(log2_erfc, d, 0.013891676f);
  log2_erfc = KILN_HORNER(log2_erfc, d, -0.05967281f);
  log2_erfc = KILN_HORNER(log2_erfc, d, -1.2164065f);
  log2_erfc = KILN_HORNER(log2_erfc, d, -3.8072212f);
  log2_erfc = KILN_HORNER(log2_erfc, d, -2.6684167f);
  vf32 near_one = 1.0f - kiln_rough_exp2(log2_erfc);
  return kiln_times_sign_of(select_f32(a < 1.0f, near_zero, near_one), x);
}

// The n for which x / 2^n lies between sqrt(1/2) and sqrt(2), for a positive normal x.
static inline vi32 kiln_nearest_exponent(vf32 x) {
  const u32 sqrt_half_bits = 0x3f3504f3;
  return (vi32)((vu32)x - sqrt_half_bits) >> 23;
}

static inline vf32 kiln_lower_exponent(vf32 x, vi32 n) { return (vf32)((vu32)x - ((vu32)n << 23)); }

// The logarithm of x, given that x = 2^exponent (1 + f) wherever x is positive and finite.
static inline vf32 kiln_log_of_parts(vf32 x, vi32 exponent, vf32 f, int is_binary) {
  vf32 p = KILN_HORNER(KILN_CONSTANT(-0.0762317f), f, 0.12914729f);
  p = KILN_HORNER(p, f, -0.132475f);
  p = KILN_HORNER(p, f, 0.14180596f);
  p = KILN_HORNER(p, f, -0.1660843f);
  p = KILN_HORNER(p, f, 0.20002013f);
  p = KILN_HORNER(p, f, -0.2500161f);
  p = KILN_HORNER(p, f, 0.33333325f);
  p = KILN_HORNER(p, f, -0.49999988f);

  vf32 n = __builtin_convertvector(exponent, vf32);
  vf32 tail = KILN_MULTIPLY_ADD(f * f, p, n * KILN_LN2_LOW);
  vf32 result = KILN_MULTIPLY_ADD(n, KILN_CONSTANT(KILN_LN2_HIGH), f + tail);
  if (is_binary) {
    tail = KILN_MULTIPLY_ADD(f * f * p, KILN_CONSTANT(KILN_LOG2_E), f * 1.925963e-08f);
    result = KILN_MULTIPLY_ADD(f, KILN_CONSTANT(KILN_LOG2_E), tail) + n;
  }

  result = select_f32(x < __builtin_inff(), result, x);
  result = select_f32(x == 0.0f, KILN_CONSTANT(-__builtin_inff()), result);
  return (vf32)((vi32)result | (x < 0.0f));  // All ones is a NaN.
}

static inline vf32 kiln_log(vf32 x, int is_binary) {
  vi32 is_subnormal = x < 0x1p-126f;
  vf32 normal = select_f32(is_subnormal, x * 0x1p23f, x);
  vi32 n = kiln_nearest_exponent(normal);
  return kiln_log_of_parts(x, n - (is_subnormal & 23), kiln_lower_exponent(normal, n) - 1.0f,
                           is_binary);
}

static inline vf32 vlog_f32(vf32 x) { return kiln_log(x, 0); }
static inline vf32 vlog2_f32(vf32 x) { return kiln_log(x, 1); }

static inline vf32 vlog1p_f32(vf32 x) {
  vf32 sum = x + 1.0f;
  vi32 n = kiln_nearest_exponent(sum);
  // f = x / 2^n + (1 / 2^n - 1) keeps the bits that the sum lost. 4 / 2^n is always normal.
  vf32 offset =
      KILN_HORNER(kiln_lower_exponent(KILN_CONSTANT(4.0f), n), KILN_CONSTANT(0.25f), -1.0f);
  vf32 f = kiln_lower_exponent(x, n) + offset;
  return select_f32(x == 0.0f, x, kiln_log_of_parts(sum, n, f, 0));
}

// Up to here, the split of pi/2 below has enough bits.
#define KILN_LARGEST_REDUCED_ANGLE 0x1p20f

// sin(a + quarter_turns pi/2), for a from 0 to KILN_LARGEST_REDUCED_ANGLE.
static inline vf32 kiln_turned_sine(vf32 a, u32 quarter_turns) {
  // a = n pi/2 + r + low
  vf32 rounded = KILN_HORNER(a, KILN_CONSTANT(0.63661975f), KILN_ROUNDER);
  vf32 n = rounded - KILN_ROUNDER;
#if KILN_HAS_FMA
  vf32 exact = KILN_MULTIPLY_ADD(n, KILN_CONSTANT(-1.5707964f), a);
  vf32 middle = n * -4.371139e-08f;
  vf32 r = exact - middle;
  vf32 lost_in_product = KILN_MULTIPLY_ADD(n, KILN_CONSTANT(4.371139e-08f), middle);
  vf32 lost_in_difference = exact - r - middle;
  vf32 low =
      KILN_MULTIPLY_ADD(n, KILN_CONSTANT(1.7151245e-15f), lost_in_product + lost_in_difference);
#else
  vf64 wide_n = __builtin_convertvector(n, vf64);
  vf64 wide_r = __builtin_convertvector(a, vf64) - wide_n * 1.5707963267341256 -
                wide_n * 6.077100506506192e-11;
  vf32 r = __builtin_convertvector(wide_r, vf32);
  vf32 low = __builtin_convertvector(wide_r - __builtin_convertvector(r, vf64), vf32);
#endif
  vf32 z = r * r;

  vf32 sine = KILN_HORNER(KILN_CONSTANT(-0.00019433978f), z, 0.008331505f);
  sine = KILN_HORNER(sine, z, -0.16666643f);
  sine = r + KILN_MULTIPLY_ADD(sine * z, r, low);

  vf32 cosine = KILN_HORNER(KILN_CONSTANT(2.4333125e-05f), z, -0.001388634f);
  cosine = KILN_HORNER(cosine, z, 0.041666623f);
  cosine = KILN_HORNER(cosine, z, -0.5f);
  cosine = 1.0f + KILN_MULTIPLY_ADD(cosine, z, -r * low);

  vu32 quadrant = (vu32)rounded + quarter_turns;
  return kiln_times_sign_of(select_f32((quadrant & 1) == 0, sine, cosine), (vf32)(quadrant << 30));
}

// NaN comes here too, so that its sign does not depend on the instructions the compiler picks.
static inline __attribute__((cold)) vf32 kiln_redo_huge_angles(vf32 x, vf32 result, int is_cosine) {
  KILN_EACH_LANE(k) {
    if (!(__builtin_fabsf(x[k]) <= KILN_LARGEST_REDUCED_ANGLE)) {
      result[k] = is_cosine ? __builtin_cosf(x[k]) : __builtin_sinf(x[k]);
    }
  }
  return result;
}

static inline vf32 vsin_f32(vf32 x) {
  vf32 a = vabs_f32(x);
  vf32 result = kiln_times_sign_of(kiln_turned_sine(a, 0), x);
  return all_lanes(a <= KILN_LARGEST_REDUCED_ANGLE) ? result : kiln_redo_huge_angles(x, result, 0);
}

static inline vf32 vcos_f32(vf32 x) {
  vf32 a = vabs_f32(x);
  vf32 result = kiln_turned_sine(a, 1);
  return all_lanes(a <= KILN_LARGEST_REDUCED_ANGLE) ? result : kiln_redo_huge_angles(x, result, 1);
}

// quarter_turns pi/2 + angle
static inline vf32 kiln_add_turns(vf32 quarter_turns, vf32 angle) {
  return quarter_turns * 1.5707964f + (quarter_turns * -4.371139e-08f + angle);
}

static inline vf32 vatan2_f32(vf32 y, vf32 x) {
  vf32 across = vabs_f32(x), up = vabs_f32(y);
  vi32 is_steep = up > across;
  vf32 q = select_f32(is_steep, across, up) / select_f32(is_steep, up, across);
  q = select_f32(up == across, select_f32(up == 0.0f, up, KILN_CONSTANT(1.0f)), q);

  vf32 z = q * q;
  vf32 p = KILN_HORNER(KILN_CONSTANT(-0.0017821442f), z, 0.010866271f);
  p = KILN_HORNER(p, z, -0.031093534f);
  p = KILN_HORNER(p, z, 0.05787887f);
  p = KILN_HORNER(p, z, -0.08399208f);
  p = KILN_HORNER(p, z, 0.10950861f);
  p = KILN_HORNER(p, z, -0.14264014f);
  p = KILN_HORNER(p, z, 0.1999853f);
  p = KILN_HORNER(p, z, -0.333333f);
  vf32 angle = kiln_times_sign_of(KILN_MULTIPLY_ADD(p * z, q, q), x);

  vf32 turns =
      select_f32(is_steep, KILN_CONSTANT(1.0f), 1.0f - kiln_times_sign_of(KILN_CONSTANT(1.0f), x));
  return kiln_times_sign_of(kiln_add_turns(turns, select_f32(is_steep, -angle, angle)), y);
}

static inline vf32 vatan_f32(vf32 x) { return vatan2_f32(x, KILN_CONSTANT(1.0f)); }

// asin(a) up to one half, and acos(a) beyond.
static inline vf32 kiln_small_arc(vf32 a) {
  vf32 z = select_f32(a > 0.5f, 0.5f - 0.5f * a, a * a);
  vf32 s = select_f32(a > 0.5f, 2.0f * vsqrt_f32(z), a);
  vf32 p = KILN_HORNER(KILN_CONSTANT(0.042158306f), z, 0.024184778f);
  p = KILN_HORNER(p, z, 0.04546915f);
  p = KILN_HORNER(p, z, 0.074953094f);
  p = KILN_HORNER(p, z, 0.16666752f);
  return KILN_MULTIPLY_ADD(p * z, s, s);
}

static inline vf32 vasin_f32(vf32 x) {
  vf32 a = vabs_f32(x), arc = kiln_small_arc(a);
  return kiln_times_sign_of(select_f32(a > 0.5f, kiln_add_turns(KILN_CONSTANT(1.0f), -arc), arc),
                            x);
}

static inline vf32 vacos_f32(vf32 x) {
  vf32 a = vabs_f32(x), arc = kiln_times_sign_of(kiln_small_arc(a), x);
  vf32 turns =
      select_f32(a > 0.5f, 1.0f - kiln_times_sign_of(KILN_CONSTANT(1.0f), x), KILN_CONSTANT(1.0f));
  return kiln_add_turns(turns, select_f32(a > 0.5f, arc, -arc));
}
