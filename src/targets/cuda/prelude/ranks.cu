// Sorting, and the first `count` of a sorted row, by one block. NaN is the largest, and equals end
// where eager's kernels put them.

// Unsigned numbers in the same order, in which -0 is less than 0.
KILN_INLINE u64 rank_key(i64 x) { return (u64)x ^ (u64)1 << 63; }
KILN_INLINE u64 rank_key(f64 x) {
  const i64 bits = __double_as_longlong(x);
  return x != x ? ~(u64)0 : bits < 0 ? ~(u64)bits : rank_key(bits);
}
KILN_INLINE u32 rank_key(f32 x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// Gives the key that is `count`-th from the least, and how many are less. In a short row each
// thread counts those for its own keys. Otherwise the key is found bit by bit.
template <int THREADS, typename KeyAt>
KILN_INLINE auto find_last(KeyAt key_at, i64 length, i64 count, i64& below_last, void* shared) {
  typedef decltype(key_at(0)) Key;
  constexpr int kLongestCounted = 2 * THREADS < 256 ? 2 * THREADS : 256;
  const auto add = [](i64 a, i64 b) { return a + b; };
  if (length <= kLongestCounted) {
    __shared__ Key keys[kLongestCounted];
    __shared__ int found[2];
    for (int k = threadIdx.x; k < length; k += THREADS) keys[k] = key_at(k);
    __syncthreads();
    for (int k = threadIdx.x; k < length; k += THREADS) {
      int below = 0, before = 0;
#pragma unroll 4
      for (int other = 0; other < length; ++other) {
        below += keys[other] < keys[k];
        before += keys[other] == keys[k] && other < k;
      }
      if (below + before == count - 1) found[0] = k, found[1] = below;
    }
    __syncthreads();
    below_last = found[1];
    return keys[found[0]];
  }
  Key last = 0;
  for (Key bit = (Key)1 << (8 * sizeof(Key) - 1); bit != 0; bit >>= 1) {
    i64 below = 0;
    for (i64 k = threadIdx.x; k < length; k += THREADS) below += key_at(k) < (last | bit);
    reduce_row<THREADS, 1, 1>(&below, shared, add);
    if (below >= count) continue;
    last |= bit;
    below_last = below;
  }
  return last;
}

// The positions of the `count` least keys: first those less than the last of them, and then those
// equal to it, each in order.
template <int THREADS, typename KeyAt>
KILN_INLINE void choose_least(KeyAt key_at, i64 length, i64* chosen, i64 count, void* shared) {
  const auto add = [](i64 a, i64 b) { return a + b; };
  i64 below_last = 0;
  const auto last = find_last<THREADS>(key_at, length, count, below_last, shared);
  i64 lesser = 0, equal = below_last;
  for (i64 k = threadIdx.x; k - threadIdx.x < length; k += THREADS) {
    const bool is_lesser = k < length && key_at(k) < last;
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

// Eager sorts up to 32 keys by the network in its usual form, where blocks point up and down in
// turn, and the places without a key count as the largest. That decides which way equals swap.
template <typename KeyAt>
KILN_INLINE void sort_in_a_warp(KeyAt key_at, i64* positions, int count) {
  __syncthreads();
  if (threadIdx.x < 32) {
    const int lane = threadIdx.x;
    i32 position = lane < count ? positions[lane] : -1;
    auto key = key_at(KILN_MAX(position, 0));
    for (int run = 2; run <= 32; run *= 2) {
      for (int distance = run / 2; distance > 0; distance /= 2) {
        const i32 other_position = __shfl_xor_sync(0xffffffff, position, distance);
        const auto other = __shfl_xor_sync(0xffffffff, key, distance);
        const bool is_in_order = lane & distance
                                     ? position < 0 || (other_position >= 0 && other < key)
                                     : other_position < 0 || (position >= 0 && key < other);
        if (is_in_order == ((lane & run) != 0)) position = other_position, key = other;
      }
    }
    if (lane < count) positions[lane] = position;
  }
}

// Without ORDERS, the chosen stay as they are found. IS_TOP says that they are chosen even if they
// are all of the row.
template <int THREADS, bool DESCENDS, bool ORDERS, bool IS_STABLE, bool IS_TOP, typename T>
KILN_INLINE void select_row(const T* row, i64 length, i64* chosen, i64 count) {
  __shared__ u64 shared[THREADS / 32];
  const auto key_of = [](T x) { return DESCENDS ? ~rank_key(x) : rank_key(x); };
  // Eager tells the two zeros apart as it chooses, but not as it sorts.
  const auto key_at = [=](i64 k) { return key_of(row[k] + 0); };
  if (count == 0) return;
  if constexpr (IS_TOP) {
    choose_least<THREADS>([=](i64 k) { return key_of(row[k]); }, length, chosen, count, shared);
  } else {
    for (i64 k = threadIdx.x; k < length; k += THREADS) chosen[k] = k;
  }
  if (!ORDERS || count == 1) return;
  if (!IS_STABLE && count <= 32) return sort_in_a_warp(key_at, chosen, count);
  sort_positions<THREADS>(key_at, chosen, count);
}
