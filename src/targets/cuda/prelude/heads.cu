// Attention on 16-bit floats that never stores its scores, after Dao's FlashAttention-2 (2023).
// A block has 64 queries of one head, 16 to a warp, and streams the keys and values past them.

// From a head's first row. The last stride is 1.
template <typename T>
struct Rows {
  T* data;
  i64 stride;
};

// Its rows are aligned to 16 bytes, and `width` is a multiple of 8. Past that, the last 8 repeat.
template <typename Mask>
struct MaskRows {
  Rows<const Mask> rows;
  i32 width;
};

template <typename Mask>
struct Head {
  Rows<const u16> query, key, value;
  MaskRows<Mask> mask;
  i32 queries, keys;
  f32 scale;
};

struct Unmodified {
  static constexpr bool kIsGiven = false;
};

// The user's function of a score, and its derivative. Each block of queries, and each of keys, has
// the beginning and the end of the others that it sees.
template <typename Function, typename Derivative>
struct Modifier {
  static constexpr bool kIsGiven = true;
  const Function& function;
  const Derivative& derivative;
  Rows<const i32> spans[2];
};

template <typename Function, typename Derivative>
KILN_INLINE Modifier<Function, Derivative> modified_by(const Function& function,
                                                       const Derivative& derivative,
                                                       Rows<const i32> of_queries,
                                                       Rows<const i32> of_keys) {
  return {function, derivative, {of_queries, of_keys}};
}

struct Span {
  i32 begin, end;
};

// Narrows the other rows that the block from `first` on must visit, to whole tiles.
template <int LINES, typename Modifying>
KILN_INLINE Span span_of(const Modifying& modifier, bool is_of_keys, i32 first, Span whole) {
  if constexpr (Modifying::kIsGiven) {
    const i32* own =
        modifier.spans[is_of_keys].data + first / 64 * modifier.spans[is_of_keys].stride;
    return {own[0] / LINES * LINES, own[1]};
  } else {
    return whole;
  }
}

template <Element ELEMENT, typename Mask>
KILN_INLINE f32 widen_mask(Mask x) {
  if constexpr (sizeof(Mask) == 4) {
    return x;
  } else {
    return ELEMENT == kBf16 ? widen_bf16(x) : widen_f16(x);
  }
}

// Over the four lanes that share a row.
template <typename Combine>
KILN_INLINE f32 across_row(f32 x, Combine combine) {
  reduce_row<4, 1, 1>(&x, nullptr, combine);
  return x;
}

// The products between a warp's own 16 rows, which stay in registers, and a tile of LINES other
// rows in shared memory. Each pair is for the lane's two rows, which are eight apart.
template <Element ELEMENT, int WIDTH, int LINES>
struct Tiles {
  static constexpr int kChunks = WIDTH / 8;
  static constexpr int kPitch = kChunks + 1;  // odd, so that eight rows lie in different banks

  typedef Chunk Stages[2][2][LINES * kPitch];
  typedef u32 Own[kChunks / 2][4];
  typedef f32 Scores[2][LINES / 4];
  typedef f32 Sums[2][2 * kChunks];

  KILN_INLINE i32 own_row(i32 first, int own) {
    return first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * own;
  }
  // A tile's rows are shuffled, so that a lane's scores are for neighbours, from this one on.
  KILN_INLINE int first_other() { return threadIdx.x % 4 * (LINES / 4); }
  KILN_INLINE int line_of(int other) {
    const int k = other % (LINES / 4);
    return k / 2 * 8 + other / (LINES / 4) * 2 + k % 2;
  }

  KILN_INLINE void load(Own& to, Rows<const u16> from, i32 first, i32 count) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const u16* row = from.data + KILN_MIN(own_row(first, own), count - 1) * from.stride;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        to[chunk / 2][chunk % 2 * 2 + own] = ((const u32*)row)[4 * chunk + threadIdx.x % 4];
    }
  }

  KILN_INLINE void fetch(Chunk* to, Rows<const u16> from, i32 first, i32 count) {
#pragma unroll
    for (int start = 0; start < LINES * kChunks; start += 128) {
      const int row = (start + threadIdx.x) / kChunks, chunk = (start + threadIdx.x) % kChunks;
      if (row < LINES)
        copy_chunk(to + line_of(row) * kPitch + chunk,
                   from.data + (first + row) * from.stride + 8 * chunk, first + row < count);
    }
  }

  // Calls `use(first, tile, tile)` for the rows of two tensors from `begin` to `end`, while the
  // next tiles arrive. Rows from `count` on are zeros.
  template <typename Use>
  KILN_INLINE void stream(Stages& stages, Rows<const u16> a, Rows<const u16> b, i32 begin, i32 end,
                          i32 count, Use use) {
#pragma unroll 1
    for (i32 first = begin - LINES, stage = 1; first < end; first += LINES, stage ^= 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (first + LINES < end) {
        fetch(stages[stage ^ 1][0], a, first + LINES, count);
        fetch(stages[stage ^ 1][1], b, first + LINES, count);
      }
      end_copies();
      if (first >= begin) use(first, stages[stage][0], stages[stage][1]);
    }
  }

  KILN_INLINE void score(Scores& scores, const Own& own, const Chunk* tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < LINES / 4; ++k) scores[0][k] = scores[1][k] = 0;
#pragma unroll
    for (int depth = 0; depth < kChunks / 2; ++depth) {
#pragma unroll
      for (int part = 0; part < LINES / 16; ++part) {
        u32 b[4];
        load_matrices(
            b, tile + (16 * part + lane / 16 * 8 + lane % 8) * kPitch + 2 * depth + lane / 8 % 2);
        multiply_add<ELEMENT>(&scores[0][4 * part], &scores[1][4 * part], own[depth], b);
        multiply_add<ELEMENT>(&scores[0][4 * part + 2], &scores[1][4 * part + 2], own[depth],
                              b + 2);
      }
    }
  }

  KILN_INLINE void add_weighted(Sums& sums, const Scores& weights, const Chunk* tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int part = 0; part < LINES / 16; ++part) {
      u32 a[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const f32* pair = &weights[k % 2][4 * part + k / 2 * 2];
        a[k] = narrow_pair<ELEMENT>(pair[0], pair[1]);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        u32 b[4];
        load_transposed(b, tile + (16 * part + lane % 16) * kPitch + chunk + lane / 16);
        multiply_add<ELEMENT>(&sums[0][2 * chunk], &sums[1][2 * chunk], a, b);
        multiply_add<ELEMENT>(&sums[0][2 * chunk + 2], &sums[1][2 * chunk + 2], a, b + 2);
      }
    }
  }

  // A result that nothing reads has no memory.
  KILN_INLINE void store(Rows<u16> to, i32 row, i32 count, const f32* sums, f32 factor) {
    if (to.data == nullptr || row >= count) return;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      ((u32*)(to.data + row * to.stride))[4 * chunk + threadIdx.x % 4] =
          narrow_pair<ELEMENT>(sums[2 * chunk] * factor, sums[2 * chunk + 1] * factor);
    }
  }
};

KILN_INLINE f32 infinity() { return f32_from_bits(0x7f800000); }
KILN_INLINE f32 weight_of(f32 score, f32 shift) {
  return quick_exp2((score - shift) * 1.44269504f);
}

// The part of a mask that is added to a lane's scores. It is fetched before they are computed.
template <Element ELEMENT, int LINES, bool HAS_MASK, typename Mask>
struct MaskTile {
  static constexpr int kCount = LINES / 4, kPacked = kCount < 8 ? kCount : 8;
  Pack<Mask, kPacked> packs[2][kCount / kPacked];

  __device__ __forceinline__ MaskTile(MaskRows<Mask> mask, i32 row, i32 rows, i32 column) {
    if constexpr (HAS_MASK) {
#pragma unroll
      for (int k = 0; k < 2 * kCount / kPacked; ++k) {
        packs[k % 2][k / 2] =
            *(const Pack<Mask, kPacked>*)(mask.rows.data +
                                          KILN_MIN(row + k % 2 * 8, rows - 1) * mask.rows.stride +
                                          KILN_MIN(column + k / 2 * kPacked, mask.width - kPacked));
      }
    }
  }

  // For a mask of bools.
  __device__ __forceinline__ bool sees(int own, int k) const {
    return packs[own][k / kPacked].lane[k % kPacked] != 0;
  }

  __device__ __forceinline__ void apply(f32 (&scores)[2][kCount], f32 scale) const {
#pragma unroll
    for (int k = 0; k < 2 * kCount; ++k) {
      f32& score = scores[k % 2][k / 2];
      if constexpr (HAS_MASK) {
        const Mask term = packs[k % 2][k / 2 / kPacked].lane[k / 2 % kPacked];
        score = fmaf(score, scale, widen_mask<ELEMENT>(term));
      } else {
        score *= scale;
      }
    }
  }
};

// Leaves a lane's scores only for the keys that its queries see. Few tiles have any others.
template <bool IS_CAUSAL, int COUNT>
KILN_INLINE void hide_later_keys(f32 (&scores)[2][COUNT], i32 query, i32 key, i32 keys) {
  if (key + COUNT <= (IS_CAUSAL ? KILN_MIN(keys, query + 1) : keys)) return;
#pragma unroll
  for (int k = 0; k < 2 * COUNT; ++k) {
    const i32 end = IS_CAUSAL ? KILN_MIN(keys, query + k % 2 * 8 + 1) : keys;
    if (key + k / 2 >= end) scores[k % 2][k / 2] = -infinity();
  }
}

template <Element ELEMENT, int WIDTH, bool HAS_MASK, bool IS_CAUSAL, typename Mask,
          typename Modifying>
struct Attention {
  // As many as let two stages of keys and values fit in 48 KiB.
  static constexpr int kKeys = WIDTH <= 80 ? 64 : WIDTH <= 176 ? 32 : 16;
  typedef Tiles<ELEMENT, WIDTH, kKeys> T;

  const Head<Mask>& head;
  const Modifying& modifier;
  f32 highest[2] = {-infinity(), -infinity()};
  f32 total[2] = {};
  typename T::Sums sums = {};
  typename T::Scores scores;

  // Turns one query's scores into weights, and brings its sums to the same scale.
  __device__ __forceinline__ void weigh(int own) {
    f32 peak = highest[own];
#pragma unroll
    for (int k = 0; k < kKeys / 4; ++k) peak = fmaxf(peak, scores[own][k]);
    peak = across_row(peak, [](f32 a, f32 b) { return fmaxf(a, b); });
    const f32 shift = peak == -infinity() ? 0 : peak;
    const f32 correction = weight_of(highest[own], shift);
    highest[own] = peak;
    total[own] *= correction;
#pragma unroll
    for (int k = 0; k < WIDTH / 4; ++k) sums[own][k] *= correction;
#pragma unroll
    for (int k = 0; k < kKeys / 4; ++k)
      total[own] += scores[own][k] = weight_of(scores[own][k], shift);
  }

  __device__ __forceinline__ void run(i32 first_query, Rows<u16> result, Rows<f32> log_sum) {
    __shared__ typename T::Stages stages;
    typename T::Own queries;
    T::load(queries, head.query, first_query, head.queries);
    const i32 end = IS_CAUSAL ? KILN_MIN(head.keys, first_query + 64) : head.keys;
    const Span span = span_of<kKeys>(modifier, false, first_query, {0, end});
    T::stream(stages, head.key, head.value, span.begin, span.end, head.keys,
              [&](i32 first, const Chunk* keys, const Chunk* values) {
                const i32 query = T::own_row(first_query, 0), key = first + T::first_other();
                const MaskTile<ELEMENT, kKeys, HAS_MASK, Mask> mask(head.mask, query, head.queries,
                                                                    key);
                T::score(scores, queries, keys);
                if constexpr (Modifying::kIsGiven) {
#pragma unroll
                  for (int k = 0; k < kKeys / 2; ++k) {
                    f32& score = scores[k % 2][k / 2];
                    modifier.function(score, KILN_MIN(query + k % 2 * 8, head.queries - 1),
                                      KILN_MIN(key + k / 2, head.keys - 1), score, 0,
                                      mask.sees(k % 2, k / 2));
                    if (!mask.sees(k % 2, k / 2)) score = -infinity();
                  }
                } else {
                  mask.apply(scores, head.scale);
                }
                hide_later_keys<IS_CAUSAL>(scores, query, key, head.keys);
                weigh(0);
                weigh(1);
                T::add_weighted(sums, scores, values);
              });
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const i32 query = T::own_row(first_query, own);
      const f32 whole = across_row(total[own], [](f32 a, f32 b) { return a + b; });
      // A query that sees no key gives zeros.
      T::store(result, query, head.queries, sums[own], whole == 0 ? 0 : 1 / whole);
      if (log_sum.data != nullptr && query < head.queries && threadIdx.x % 4 == 0)
        log_sum.data[query * log_sum.stride] = highest[own] + logf(whole);
    }
  }
};

// A block finds the gradients either of 64 queries or of 64 keys and values. So the weights are
// computed twice, but no sum is shared between blocks, and the bits repeat.
template <Element ELEMENT, int WIDTH, bool HAS_MASK, bool IS_CAUSAL, typename Mask,
          typename Modifying>
struct AttentionBackward {
  // As many as leave room in the registers for the sums.
  static constexpr int kLines = WIDTH <= 80 ? 32 : 16;
  typedef Tiles<ELEMENT, WIDTH, kLines> T;
  typedef MaskTile<ELEMENT, kLines, HAS_MASK, Mask> Masking;

  const Head<Mask>& head;
  const Modifying& modifier;
  Rows<const f32> overlap;  // of each query's result with its gradient
  Rows<const f32> log_sum;
  Rows<const u16> gradient;
  MaskRows<Mask> turned_mask;  // with a row for each key
  typename T::Scores weights;
  typename T::Scores slopes;

  // It is infinite, so that the weights are zero, for a query that sees no key or is past the end.
  __device__ __forceinline__ f32 shift_of(i32 query) const {
    const f32 shift = log_sum.data[KILN_MIN(query, head.queries - 1) * log_sum.stride];
    return query >= head.queries || shift == -infinity() ? infinity() : shift;
  }
  __device__ __forceinline__ f32 overlap_of(i32 query) const {
    return overlap.data[KILN_MIN(query, head.queries - 1) * overlap.stride];
  }

  // Turns a score into its weight, and the weight's gradient into the score's.
  __device__ __forceinline__ void weigh(const Masking& mask, int own, int k, i32 query, i32 key,
                                        f32 shift, f32 shared) {
    f32 &weight = weights[own][k], &slope = slopes[own][k];
    if constexpr (Modifying::kIsGiven) {
      const bool is_inside = query < head.queries && key < head.keys, is_seen = mask.sees(own, k);
      const f32 score = weight;
      query = KILN_MIN(query, head.queries - 1), key = KILN_MIN(key, head.keys - 1);
      modifier.function(weight, query, key, score, 0, is_seen);
      weight = weight_of(is_inside && is_seen ? weight : -infinity(), shift);
      modifier.derivative(slope, query, key, score, weight * (slope - shared), is_seen);
      if (!is_inside) slope = 0;
    } else {
      weight = weight_of(weight, shift);
      slope = weight * (slope - shared);
    }
  }

  __device__ __forceinline__ void of_queries(typename T::Stages& stages, i32 first_query,
                                             Rows<u16> result) {
    typename T::Own queries, gradients;
    typename T::Sums sums = {};
    T::load(queries, head.query, first_query, head.queries);
    T::load(gradients, gradient, first_query, head.queries);
    const i32 query = T::own_row(first_query, 0);
    const f32 shifts[] = {shift_of(query), shift_of(query + 8)};
    const f32 overlaps[] = {overlap_of(query), overlap_of(query + 8)};
    const i32 end = IS_CAUSAL ? KILN_MIN(head.keys, first_query + 64) : head.keys;
    const Span span = span_of<kLines>(modifier, false, first_query, {0, end});
    T::stream(stages, head.key, head.value, span.begin, span.end, head.keys,
              [&](i32 first, const Chunk* keys, const Chunk* values) {
                const i32 key = first + T::first_other();
                const Masking mask(head.mask, query, head.queries, key);
                T::score(weights, queries, keys);
                T::score(slopes, gradients, values);
                if constexpr (!Modifying::kIsGiven) {
                  mask.apply(weights, head.scale);
                  hide_later_keys<IS_CAUSAL>(weights, query, key, head.keys);
                }
#pragma unroll
                for (int k = 0; k < kLines / 2; ++k)
                  weigh(mask, k % 2, k / 2, query + k % 2 * 8, key + k / 2, shifts[k % 2],
                        overlaps[k % 2]);
                T::add_weighted(sums, slopes, keys);
              });
#pragma unroll
    for (int own = 0; own < 2; ++own)
      T::store(result, query + 8 * own, head.queries, sums[own], head.scale);
  }

  __device__ __forceinline__ void of_keys(typename T::Stages& stages, i32 first_key,
                                          Rows<u16> for_keys, Rows<u16> for_values) {
    typename T::Own keys, values;
    typename T::Sums key_sums = {}, value_sums = {};
    T::load(keys, head.key, first_key, head.keys);
    T::load(values, head.value, first_key, head.keys);
    const i32 key = T::own_row(first_key, 0);
    const Span span =
        span_of<kLines>(modifier, true, first_key, {IS_CAUSAL ? first_key : 0, head.queries});
    T::stream(stages, head.query, gradient, span.begin, span.end, head.queries,
              [&](i32 first, const Chunk* queries, const Chunk* gradients) {
                const Masking mask(turned_mask, key, head.keys, first + T::first_other());
                // Each lane fetches one query's two numbers for the whole warp.
                const f32 shifts = shift_of(first + threadIdx.x % 32);
                const f32 overlaps = overlap_of(first + threadIdx.x % 32);
                T::score(weights, keys, queries);
                T::score(slopes, values, gradients);
                if constexpr (!Modifying::kIsGiven) mask.apply(weights, head.scale);
#pragma unroll
                for (int k = 0; k < kLines / 4; ++k) {
                  const int other = T::first_other() + k;
                  const f32 shift = __shfl_sync(0xffffffff, shifts, other);
                  const f32 shared = __shfl_sync(0xffffffff, overlaps, other);
#pragma unroll
                  for (int own = 0; own < 2; ++own) {
                    if (IS_CAUSAL && first + other < key + 8 * own) weights[own][k] = -infinity();
                    weigh(mask, own, k, first + other, key + 8 * own, shift, shared);
                  }
                }
                T::add_weighted(value_sums, weights, gradients);
                T::add_weighted(key_sums, slopes, queries);
              });
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      T::store(for_keys, key + 8 * own, head.keys, key_sums[own], head.scale);
      T::store(for_values, key + 8 * own, head.keys, value_sums[own], 1);
    }
  }

  // The keys' parts have more to do, so they come first. The queries' follow from the last back.
  __device__ __forceinline__ void run(i32 part, Rows<u16> for_queries, Rows<u16> for_keys,
                                      Rows<u16> for_values) {
    __shared__ typename T::Stages stages;
    const i32 key_parts = (head.keys + 63) / 64, last = key_parts + (head.queries - 1) / 64;
    if (part < key_parts) {
      of_keys(stages, 64 * part, for_keys, for_values);
    } else {
      of_queries(stages, 64 * (last - part), for_queries);
    }
  }
};
