// For products that stream quantized weights: the small numbers that a word is packed from.

template <int SHIFT, int BITS, bool IS_SIGNED>
KILN_INLINE i32 field(u32 word) {
  const u32 top = word << (32 - SHIFT - BITS);
  return IS_SIGNED ? (i32)top >> (32 - BITS) : (i32)(top >> (32 - BITS));
}

// Gives the field plus `offset`. A conversion would be slow, so the bits stay where they are, as
// digits of a float whose exponent makes them whole numbers. They are at most eight.
template <int SHIFT, int BITS, bool IS_SIGNED>
KILN_INLINE f32 field_as_float(u32 word, i32 offset) {
  constexpr int kDown = SHIFT + BITS <= 23 ? 0 : 16, kAt = SHIFT - kDown;
  constexpr u32 kMask = ((1 << BITS) - 1) << kAt, kSign = IS_SIGNED ? 1 << (BITS - 1) : 0;
  constexpr u32 kRest = (150 - kAt) << 23 | kSign << kAt;
#ifdef __CUDA_ARCH__
  // The compiler would give each constant an instruction of its own.
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(bits) : "r"(word >> kDown), "n"(kMask), "r"(kRest));
#else
  const u32 bits = (word >> kDown & kMask) ^ kRest;
#endif
  return f32_from_bits(bits) - (f32)((1 << (23 - kAt)) + (i32)kSign - offset);
}

template <int SHIFT>
KILN_INLINE f32 field_as_f8e4m3(u32 word) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)(word >> (SHIFT & 16))));
  return widen_f16(pair >> (SHIFT & 8) * 2);
#else
  return widen_f8e4m3(word >> SHIFT);
#endif
}

// A lane has WORDS pairs of steps for each of its ROWS in `a`, and the same for one token in `b`.
template <Element ELEMENT, int ROWS, int WORDS>
KILN_INLINE void multiply_units(f32 (&sums)[ROWS][2], const u32* a, const u32 (&b)[WORDS]) {
#pragma unroll
  for (int word = 0; word < WORDS; word += 2) {
#pragma unroll
    for (int row = 0; row < ROWS; row += 2) {
      const u32 *upper = a + row * WORDS + word, *lower = upper + WORDS;
      const u32 both[4] = {upper[0], lower[0], upper[1], lower[1]};
      multiply_add<ELEMENT>(sums[row], sums[row + 1], both, b + word);
    }
  }
}

template <int FLOATS>
KILN_INLINE f32* shared_room() {
  __shared__ f32 room[FLOATS];
  return room;
}

// There are only two rooms, so that the products of a bundle do not each take one of their own.
template <typename Array>
KILN_INLINE Array& in_shared_room() {
  constexpr int kSmall = 2304, kLarge = 8704;
  static_assert(sizeof(Array) <= 4 * kLarge, "it does not fit");
  return *(Array*)shared_room<sizeof(Array) <= 4 * kSmall ? kSmall : kLarge>();
}
