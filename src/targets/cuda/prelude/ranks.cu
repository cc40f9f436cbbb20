// Sorting, and the first `count` of a sorted row, by one block. NaN is the largest, and equals keep
// their order.

// Unsigned numbers in the same order.
KILN_INLINE u64 rank_key(i64 x) { return (u64)x ^ (u64)1 << 63; }
KILN_INLINE u64 rank_key(f64 x) {
  const i64 bits = __double_as_longlong(x + 0.0);
  return x != x ? ~(u64)0 : bits < 0 ? ~(u64)bits : rank_key(bits);
}
KILN_INLINE u32 rank_key(f32 x) {
  const u32 bits = __float_as_uint(x + 0.0f);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// The positions of the `count` least keys, in no useful order. The last key is found bit by bit.
template <int THREADS, typename KeyAt>
KILN_INLINE void choose_least(KeyAt key_at, i64 length, i64* chosen, i64 count, void* shared) {
  typedef decltype(key_at(0)) Key;
  const auto add = [](i64 a, i64 b) { return a + b; };
  Key last = 0;
  i64 below_last = 0;
  for (Key bit = (Key)1 << (8 * sizeof(Key) - 1); bit != 0 && count < length; bit >>= 1) {
    i64 below = 0;
    for (i64 k = threadIdx.x; k < length; k += THREADS) below += key_at(k) < (last | bit);
    reduce_row<THREADS, 1, 1>(&below, shared, add);
    if (below >= count) continue;
    last |= bit;
    below_last = below;
  }
  i64 lesser = 0, equal = below_last;
  for (i64 k = threadIdx.x; k - threadIdx.x < length; k += THREADS) {
    const bool is_lesser = k < length && (count == length || key_at(k) < last);
    const bool is_equal = k < length && !is_lesser && key_at(k) == last;
    const i64 lesser_so_far = scan_row<THREADS>((i64)is_lesser, lesser, shared, add);
    const i64 equal_so_far = scan_row<THREADS>((i64)is_equal, equal, shared, add);
    if (is_lesser) chosen[lesser_so_far - 1] = k;
    if (is_equal && equal_so_far <= count) chosen[equal_so_far - 1] = k;
  }
}

// Batcher's bitonic network, in the form whose comparisons all point one way, so that it takes any
// length.
template <int THREADS, typename KeyAt>
KILN_INLINE void sort_positions(KeyAt key_at, i64* positions, i64 count) {
  for (i64 run = 1; run < count; run *= 2) {
    for (i64 distance = run; distance > 0; distance /= 2) {
      __syncthreads();
      for (i64 pair = threadIdx.x;; pair += THREADS) {
        const i64 low = 2 * pair - (pair & (distance - 1));
        const i64 high = low ^ (distance == run ? 2 * run - 1 : distance);
        if (low >= count) break;
        if (high >= count) continue;
        const i64 a = positions[low], b = positions[high];
        if (key_at(a) < key_at(b) || (key_at(a) == key_at(b) && a < b)) continue;
        positions[low] = b;
        positions[high] = a;
      }
    }
  }
}

template <int THREADS, bool DESCENDS, typename T>
KILN_INLINE void select_row(const T* row, i64 length, i64* chosen, i64 count) {
  __shared__ u64 shared[THREADS / 32];
  const auto key_at = [=](i64 k) { return DESCENDS ? ~rank_key(row[k]) : rank_key(row[k]); };
  if (count == 0) return;
  choose_least<THREADS>(key_at, length, chosen, count, shared);
  sort_positions<THREADS>(key_at, chosen, count);
}
