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
