// Vectors of 8-bit floats. Weights are read far more often than anything is rounded to these types,
// so only the loads are quick. The formats are described in loop/prelude/scalar.c.

#if KILN_AVX && KILN_LANES >= 8
static inline vi16 kiln_load_words(const u8* from) {
  vi16 words;
  __asm__("vpmovsxbw %1, %0" : "=v"(words) : "m"(*(const u8(*)[KILN_LANES])from));
  return words;
}
static inline vf32 kiln_widen_words(vi16 halves) {
  vf32 wide;
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(halves));
  return wide;
}
static inline vf32 load_f8e5m2(const u8* from) {
  return kiln_widen_words(kiln_load_words(from) << 8);
}
// The top exponent bit holds a copy of the sign. The sum carries into it only for a NaN.
static inline vf32 load_f8e4m3(const u8* from) {
  const vi16 bits = kiln_load_words(from) << 7;
  return kiln_widen_words(bits ^ ((bits + 0x80) & 0x4000)) * 256;
}
#else
#define KILN_DEFINE_FLOAT8_LOAD(T)                  \
  static inline vf32 load_##T(const u8* from) {     \
    vf32 wide = {0};                                \
    KILN_EACH_LANE(k) wide[k] = widen_##T(from[k]); \
    return wide;                                    \
  }
KILN_DEFINE_FLOAT8_LOAD(f8e4m3)
KILN_DEFINE_FLOAT8_LOAD(f8e5m2)
#endif

#define KILN_DEFINE_FLOAT8(T)                                                                  \
  static inline void store_##T(u8* to, vf32 x) { KILN_EACH_LANE(k) to[k] = narrow_##T(x[k]); } \
  static inline vf32 vround_##T(vf32 x) {                                                      \
    KILN_EACH_LANE(k) x[k] = round_##T(x[k]);                                                  \
    return x;                                                                                  \
  }
KILN_DEFINE_FLOAT8(f8e4m3)
KILN_DEFINE_FLOAT8(f8e5m2)
