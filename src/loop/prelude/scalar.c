// Scalar operations that C lacks or leaves undefined. Valid as C and as CUDA C; the text before it
// defines KILN_INLINE and the type names.

#define KILN_MIN(a, b) ((a) < (b) ? (a) : (b))
#define KILN_MAX(a, b) ((a) > (b) ? (a) : (b))

// Neither traps. A zero divisor is reported, where eager reports it, by a separate check.
KILN_INLINE i64 int_div(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? (i64)(0 - (u64)a) : a / b; }
KILN_INLINE i64 int_fmod(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }

KILN_INLINE i64 floor_div(i64 a, i64 b) {
  return int_div(a, b) - (int_fmod(a, b) != 0 && (a < 0) != (b < 0));
}
KILN_INLINE i64 floor_mod(i64 a, i64 b) {
  i64 rest = int_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

KILN_INLINE i64 int_pow(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = base; exponent != 0; exponent >>= 1, square *= square) {
    if (exponent & 1) result *= square;
  }
  return (i64)result;
}

// A count that is negative or past the type's width shifts everything out.
KILN_INLINE i64 int_shift_left(i64 a, i64 count) { return (u64)count > 63 ? 0 : (u64)a << count; }
KILN_INLINE i64 int_shift_right(i64 a, i64 count) { return a >> ((u64)count > 63 ? 63 : count); }

// 8-bit floats, by way of float16. E5M2 is its upper byte. E4M3 lies in the seven bits below its
// top exponent bit, as 1/256 of the value, and all those bits set are its NaN.
KILN_INLINE f32 widen_f8e5m2(u8 bits) { return widen_f16(bits << 8); }
KILN_INLINE u8 narrow_f8e5m2(f32 x) { return x != x ? 0x7f : narrow_f16(x) >> 8; }
KILN_INLINE f32 widen_f8e4m3(u8 bits) {
  return widen_f16((bits & 0x7f) == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}
KILN_INLINE u8 narrow_f8e4m3(f32 x) {
  const u32 half = narrow_f16(x * (1.0f / 256));
  return x != x ? 0x7f : (half >> 8 & 0x80) | (half >> 7 & 0x7f);
}

// Adding a power of two leaves only the digits that the format has, and rounds to even.
KILN_INLINE f32 round_float8(f32 x, f32 least_normal, f32 spacing, f32 largest, u32 beyond) {
  const u32 bits = f32_to_bits(x), sign = bits & 0x80000000;
  const f32 size = f32_from_bits(bits ^ sign);
  if (!(size < 2 * largest)) return x != x ? x : f32_from_bits(beyond | sign);
  const f32 binade = f32_from_bits(bits & 0x7f800000);
  const f32 anchor = KILN_MAX(binade, least_normal) * (spacing * 0x1p23f);
  const f32 rounded = size + anchor - anchor;
  return f32_from_bits((rounded > largest ? beyond : f32_to_bits(rounded)) | sign);
}
KILN_INLINE f32 round_f8e4m3(f32 x) { return round_float8(x, 0x1p-6f, 0x1p-3f, 448, 0x7fc00000); }
KILN_INLINE f32 round_f8e5m2(f32 x) {
  return round_float8(x, 0x1p-14f, 0x1p-2f, 57344, 0x7f800000);
}

// Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
KILN_INLINE i64 philox(u64 key, u64 low, u64 high, int half) {
  u32 a = low, b = low >> 32, c = high, d = high >> 32, first_key = key, second_key = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 first = (u64)0xD2511F53 * a, second = (u64)0xCD9E8D57 * c;
    a = (u32)(second >> 32) ^ b ^ first_key;
    b = second;
    c = (u32)(first >> 32) ^ d ^ second_key;
    d = first;
    first_key += 0x9E3779B9;
    second_key += 0xBB67AE85;
  }
  return half ? (u64)d << 32 | c : (u64)b << 32 | a;
}
