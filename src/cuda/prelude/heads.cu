// Attention on 16-bit floats that never stores its scores, after Dao's FlashAttention-2 (2023).
// A block has 64 queries of one head, 16 to a warp, and streams the keys and values past them.

// From a head's first row. The last stride is 1.
template <typename T>
struct Rows {
  T* data;
  i64 stride;
};

template <typename Mask>
struct Head {
  Rows<const u16> query, key, value;
  Rows<u16> result;
  Rows<const Mask> mask;
  i32 queries, keys;
  f32 scale;
};

template <Element ELEMENT>
KILN_INLINE u32 narrow_pair(f32 first, f32 second) {
#ifdef __CUDA_ARCH__
  u32 pair;
  if constexpr (ELEMENT == kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
#else
  if constexpr (ELEMENT == kF16) return narrow_f16(first) | (u32)narrow_f16(second) << 16;
  return narrow_bf16(round_bf16(first)) | (u32)narrow_bf16(round_bf16(second)) << 16;
#endif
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

template <Element ELEMENT, int WIDTH, bool HAS_MASK, bool IS_CAUSAL, typename Mask>
struct Attention {
  static constexpr int kChunks = WIDTH / 8;
  static constexpr int kPitch = kChunks + 1;  // odd, so that eight rows lie in different banks
  // As many as let two stages of keys and values fit in 48 KiB.
  static constexpr int kKeys = WIDTH <= 80 ? 64 : WIDTH <= 176 ? 32 : 16;

  const Head<Mask>& head;
  const int lane = threadIdx.x % 32;
  // Each pair is for the lane's two queries, which are eight apart.
  i32 query[2];
  f32 highest[2];
  f32 total[2] = {};
  f32 sums[2][2 * kChunks] = {};
  f32 scores[2][kKeys / 4];
  u32 queries[kChunks / 2][4];

  __device__ __forceinline__ void load_queries(i32 first) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      query[own] = first + threadIdx.x / 32 * 16 + lane / 4 + 8 * own;
      highest[own] = f32_from_bits(0xff800000);
      const u16* row = head.query.data + KILN_MIN(query[own], head.queries - 1) * head.query.stride;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        queries[chunk / 2][chunk % 2 * 2 + own] = ((const u32*)row)[4 * chunk + lane % 4];
    }
  }

  __device__ __forceinline__ void fetch(Rows<const u16> from, i32 first, Chunk* to) {
#pragma unroll
    for (int start = 0; start < kKeys * kChunks; start += 128) {
      const int line = (start + threadIdx.x) / kChunks, chunk = (start + threadIdx.x) % kChunks;
      if (line < kKeys)
        copy_chunk(to + line * kPitch + chunk, from.data + (first + line) * from.stride + 8 * chunk,
                   first + line < head.keys);
    }
  }

  __device__ __forceinline__ void score(const Chunk* keys) {
#pragma unroll
    for (int k = 0; k < kKeys / 4; ++k) scores[0][k] = scores[1][k] = 0;
#pragma unroll
    for (int depth = 0; depth < kChunks / 2; ++depth) {
#pragma unroll
      for (int part = 0; part < kKeys / 16; ++part) {
        u32 b[4];
        load_matrices(
            b, keys + (16 * part + lane / 16 * 8 + lane % 8) * kPitch + 2 * depth + lane / 8 % 2);
        multiply_add<ELEMENT>(&scores[0][4 * part], &scores[1][4 * part], queries[depth], b);
        multiply_add<ELEMENT>(&scores[0][4 * part + 2], &scores[1][4 * part + 2], queries[depth],
                              b + 2);
      }
    }
  }

  // Turns one query's scores into weights, and brings its sums to the same scale.
  __device__ __forceinline__ void weigh(int own, i32 first) {
    const f32 nothing = f32_from_bits(0xff800000);
    const i32 end = IS_CAUSAL ? KILN_MIN(head.keys, query[own] + 1) : head.keys;
    const Mask* mask = head.mask.data + KILN_MIN(query[own], head.queries - 1) * head.mask.stride;
    f32 peak = highest[own];
#pragma unroll
    for (int k = 0; k < kKeys / 4; ++k) {
      const i32 key = first + k / 2 * 8 + lane % 4 * 2 + k % 2;
      f32 score = scores[own][k] * head.scale;
      if constexpr (HAS_MASK) score += widen_mask<ELEMENT>(mask[KILN_MIN(key, head.keys - 1)]);
      scores[own][k] = key < end ? score : nothing;
      peak = fmaxf(peak, scores[own][k]);
    }
    peak = across_row(peak, [](f32 a, f32 b) { return fmaxf(a, b); });
    const f32 shift = peak == nothing ? 0 : peak;
    const auto weight = [&](f32 score) { return exp2f((score - shift) * 1.44269504f); };
    const f32 correction = weight(highest[own]);
    highest[own] = peak;
    total[own] *= correction;
#pragma unroll
    for (int k = 0; k < 2 * kChunks; ++k) sums[own][k] *= correction;
#pragma unroll
    for (int k = 0; k < kKeys / 4; ++k) total[own] += scores[own][k] = weight(scores[own][k]);
  }

  __device__ __forceinline__ void add_values(const Chunk* values) {
#pragma unroll
    for (int part = 0; part < kKeys / 16; ++part) {
      u32 a[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const f32* pair = &scores[k % 2][4 * part + k / 2 * 2];
        a[k] = narrow_pair<ELEMENT>(pair[0], pair[1]);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        u32 b[4];
        load_transposed(b, values + (16 * part + lane % 16) * kPitch + chunk + lane / 16);
        multiply_add<ELEMENT>(&sums[0][2 * chunk], &sums[1][2 * chunk], a, b);
        multiply_add<ELEMENT>(&sums[0][2 * chunk + 2], &sums[1][2 * chunk + 2], a, b + 2);
      }
    }
  }

  // A query that sees no key gives zeros.
  __device__ __forceinline__ void store(int own) {
    const f32 whole = across_row(total[own], [](f32 a, f32 b) { return a + b; });
    const f32 share = whole == 0 ? 0 : 1 / whole;
    u32* row = (u32*)(head.result.data + query[own] * head.result.stride);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (query[own] < head.queries)
        row[4 * chunk + lane % 4] =
            narrow_pair<ELEMENT>(sums[own][2 * chunk] * share, sums[own][2 * chunk + 1] * share);
    }
  }

  __device__ __forceinline__ void run(i32 first_query) {
    __shared__ Chunk stages[2][2][kKeys * kPitch];
    load_queries(first_query);
    const i32 end = IS_CAUSAL ? KILN_MIN(head.keys, first_query + 64) : head.keys;
#pragma unroll 1
    for (i32 first = -kKeys, stage = 1; first < end; first += kKeys, stage ^= 1) {
      wait_for_copies<0>();
      __syncthreads();
      if (first + kKeys < end) {
        fetch(head.key, first + kKeys, stages[stage ^ 1][0]);
        fetch(head.value, first + kKeys, stages[stage ^ 1][1]);
      }
      end_copies();
      if (first < 0) continue;
      score(stages[stage][0]);
      weigh(0, first);
      weigh(1, first);
      add_values(stages[stage][1]);
    }
    store(0);
    store(1);
  }
};
