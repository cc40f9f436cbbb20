// Attention with few queries, as in decoding, which is bound by reading the keys and the values.
// A warp loads 16 of those at a time, straight into the registers that tensor cores read. What it
// finds for a query is a *part*. A block joins its warps' parts, and a second kernel the blocks'.

// A part has its weighted sums, its highest score, to which those are relative, and its weight.
template <int WIDTH>
constexpr int kFloatsOfAPart = WIDTH + 4;

KILN_INLINE f32 weight_below(f32 score, f32 peak) {
  return weight_of(score, peak == -infinity() ? 0 : peak);
}

// These are four neighbouring columns of a part.
template <int WIDTH>
struct PartColumns {
  const int column;
  Pack<f32, 4> sums{};
  f32 highest = -infinity(), total = 0;

  // Joins every `step`th part from `first` on.
  __device__ __forceinline__ PartColumns(int column, const f32* parts, i32 first, i32 step, i32 end)
      : column(column) {
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (; first < end; first += kInFlight * step) {
      Pack<f32, 4> others[kInFlight] = {};
      Pack<f32, 2> numbers[kInFlight];
      f32 peak = highest;
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const f32* const part = parts + (first + n * step) * kFloatsOfAPart<WIDTH>;
        numbers[n] = {{-infinity(), 0}};
        if (first + n * step >= end) continue;
        others[n] = *(const Pack<f32, 4>*)(part + column);
        numbers[n] = *(const Pack<f32, 2>*)(part + WIDTH);
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) peak = fmaxf(peak, numbers[n].lane[0]);
      const f32 correction = weight_below(highest, peak);
      highest = peak, total *= correction;
#pragma unroll
      for (int k = 0; k < 4; ++k) sums.lane[k] *= correction;
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const f32 weight = weight_below(numbers[n].lane[0], peak);
        total = fmaf(weight, numbers[n].lane[1], total);
#pragma unroll
        for (int k = 0; k < 4; ++k) sums.lane[k] = fmaf(weight, others[n].lane[k], sums.lane[k]);
      }
    }
  }

  template <Element>
  __device__ __forceinline__ void store(f32* parts, i32 part) const {
    f32* const to = parts + part * kFloatsOfAPart<WIDTH>;
    *(Pack<f32, 4>*)(to + column) = sums;
    if (column == 0) *(Pack<f32, 2>*)(to + WIDTH) = {{highest, total}};
  }

  // This stores the result itself. A query that sees no key gives zeros.
  template <Element ELEMENT>
  __device__ __forceinline__ void store(u16* to, i32 /*part*/) const {
    const f32 factor = choose(total == 0, 0, quick_inverse(total));
    const f32* const own = sums.lane;
    *(Pack<u32, 2>*)(to + column) = {{narrow_pair<ELEMENT>(own[0] * factor, own[1] * factor),
                                      narrow_pair<ELEMENT>(own[2] * factor, own[3] * factor)}};
  }
};

// A warp's eight rows are queries. Each quad has the scores of one, and each lane the sums of two.
template <Element ELEMENT, int WIDTH>
struct QueriesOfAWarp {
  static constexpr int kKeyChunks = (WIDTH + 31) / 32, kValueChunks = (WIDTH + 63) / 64;

  Chunk query[kKeyChunks];
  f32 highest = -infinity(), total = 0;
  f32 sums[kValueChunks][8][2] = {};

  KILN_INLINE int quad() { return threadIdx.x % 32 / 4; }
  // A lane has four scores, for the keys at these places among the 16.
  KILN_INLINE int key_of(int k) { return k / 2 * 8 + threadIdx.x % 4 * 2 + k % 2; }

  // The lanes that share a row take its chunks in turns.
  template <int LANES, int COUNT>
  KILN_INLINE void fetch(Chunk (&to)[COUNT], const u16* row, int lane, bool is_inside) {
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
      const bool is_column = WIDTH % (8 * LANES) == 0 || 8 * (lane + LANES * k) < WIDTH;
      to[k] = is_inside && is_column ? ((const Chunk*)row)[lane + LANES * k] : Chunk{};
    }
  }

  // Tensor cores add up steps in any order, so a lane's chunks serve as they are.
  __device__ __forceinline__ void score(f32* scores, const Chunk (&key)[kKeyChunks]) const {
    f32 unused[2] = {};
#pragma unroll
    for (int k = 0; k < 2 * kKeyChunks; ++k) {
      const u32* const words = query[k / 2].lane + k % 2 * 2;
      const u32 left[4] = {words[0], 0, words[1], 0};
      multiply_add<ELEMENT>(scores, unused, left, key[k / 2].lane + k % 2 * 2);
    }
  }

  // The values are the left factor, turned, so that no sums are wasted on absent queries.
  __device__ __forceinline__ void add(f32 (&scores)[4], const Chunk (&values)[4][kValueChunks]) {
    const f32 own = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    const f32 peak = fmaxf(highest, highest_in_row(own)), correction = weight_below(highest, peak);
    highest = peak, total *= correction;
#pragma unroll
    for (int k = 0; k < 4; ++k) total += scores[k] = weight_below(scores[k], peak);
    const u32 weights[] = {narrow_pair<ELEMENT>(scores[0], scores[1]),
                           narrow_pair<ELEMENT>(scores[2], scores[3])};
    const f32 corrections[] = {__shfl_sync(0xffffffff, correction, threadIdx.x % 4 * 8),
                               __shfl_sync(0xffffffff, correction, threadIdx.x % 4 * 8 + 4)};
#pragma unroll
    for (int k = 0; k < 4 * kValueChunks; ++k) {
      f32(*const pair)[2] = sums[k / 4] + k % 4 * 2;
      u32 turned[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        pair[n / 2][n % 2] *= corrections[n % 2];
        turned[n] = __byte_perm(values[n & 2][k / 4].lane[k % 4], values[n | 1][k / 4].lane[k % 4],
                                n % 2 ? 0x7632 : 0x5410);
      }
      multiply_add<ELEMENT>(pair[0], pair[1], turned, weights);
    }
  }

  template <int WARPS>
  __device__ __forceinline__ void store(f32 (&parts)[8][WARPS][kFloatsOfAPart<WIDTH>]) const {
    const int warp = threadIdx.x / 32;
    const f32 whole = sum_of_row(total);
    if (threadIdx.x % 4 == 0) *(Pack<f32, 2>*)&parts[quad()][warp][WIDTH] = {{highest, whole}};
#pragma unroll
    for (int k = 0; k < 4 * kValueChunks; ++k) {
      const int column = 8 * (quad() + k / 4 * 8) + (k & 2) * 2, row = k % 2;
      const f32(*const own)[2] = sums[k / 4] + (k & 2) * 2;
      if (column >= WIDTH) continue;
      *(Pack<f32, 4>*)&parts[threadIdx.x % 4 * 2 + row][warp][column] = {
          {own[0][row], own[1][row], own[2][row], own[3][row]}};
    }
  }
};

template <typename Bias>
struct FewQueries {
  Heads<const u16> query, key, value;
  Heads<const Bias> bias;
  i32 heads, queries, keys, parts;
  i32 members;  // the heads of queries that share their keys and values
  f32 scale;
};

// A block has eight among the queries of the heads that share keys. Blocks take turns along those.
template <Element ELEMENT, int WIDTH, int WARPS, bool HAS_BIAS, bool IS_CAUSAL, typename Bias,
          typename Result>
KILN_INLINE void attend_in_parts(const FewQueries<Bias>& job, Heads<Result> result, u32 block) {
  typedef QueriesOfAWarp<ELEMENT, WIDTH> Own;
  const u32 rows = job.members * job.queries, tiles = (rows + 7) / 8;
  const u32 groups = job.heads / job.members, group = block / tiles / job.parts;
  const u32 part = block / tiles % job.parts, first_row = block % tiles * 8;
  const HeadPlace first{(i32)(group / groups), (i32)(group % groups * job.members)};
  const auto head_of = [&](u32 row) {
    return HeadPlace{first.sample, first.number + (i32)(row / job.queries)};
  };
  const u32 own_row = KILN_MIN(first_row + Own::quad(), rows - 1), query = own_row % job.queries;
  const u32 end = IS_CAUSAL ? KILN_MIN(job.keys, query + 1) : job.keys;
  const Rows<const u16> keys = job.key.of(first), values = job.value.of(first);
  const Bias* const biases = job.bias.row(head_of(own_row), query);

  Own own;
  wait_for_earlier_kernels();
  Own::template fetch<4>(own.query, job.query.row(head_of(own_row), query), threadIdx.x % 4, true);
#pragma unroll 1
  for (u32 from = 16 * (part * WARPS + threadIdx.x / 32); from < job.keys;
       from += 16 * WARPS * job.parts) {
    Chunk own_keys[2][Own::kKeyChunks], own_values[4][Own::kValueChunks];
    f32 scores[4] = {}, added[4] = {};
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const u32 key = from + 8 * k + Own::quad();
      Own::template fetch<4>(own_keys[k], keys.data + key * keys.stride, threadIdx.x % 4,
                             key < job.keys);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const u32 key = from + Own::key_of(k);
      Own::template fetch<8>(own_values[k], values.data + key * values.stride, Own::quad(),
                             key < job.keys);
      if (!HAS_BIAS || key >= job.keys) continue;
      added[k] = sizeof(Bias) == 2 ? half_of<ELEMENT>(biases[key], 0) : biases[key];
    }
    own.score(scores, own_keys[0]);
    own.score(scores + 2, own_keys[1]);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      scores[k] = from + Own::key_of(k) < end ? scores[k] * job.scale + added[k] : -infinity();
    own.add(scores, own_values);
  }

  __shared__ __align__(16) f32 parts[8][WARPS][kFloatsOfAPart<WIDTH>];
  own.store(parts);
  __syncthreads();
  constexpr u32 kUnits = WIDTH / 4;
#pragma unroll 1
  for (u32 k = threadIdx.x; k < KILN_MIN(rows - first_row, 8u) * kUnits; k += 32 * WARPS) {
    const u32 row = first_row + k / kUnits;
    PartColumns<WIDTH>(k % kUnits * 4, parts[k / kUnits][0], 0, 1, WARPS)
        .template store<ELEMENT>(result.row(head_of(row), row % job.queries), part);
  }
}

// A block has one query, whose parts so many TEAMS of threads share out.
template <Element ELEMENT, int WIDTH, int TEAMS>
KILN_INLINE void join_parts(const f32* parts, i32 count, u16* result) {
  __shared__ __align__(16) f32 joined[TEAMS * kFloatsOfAPart<WIDTH>];
  const int team = threadIdx.x / (WIDTH / 4), column = threadIdx.x % (WIDTH / 4) * 4;
  wait_for_earlier_kernels();
  const PartColumns<WIDTH> own(column, parts, team, TEAMS, count);
  own.template store<ELEMENT>(joined, team);
  __syncthreads();
  if (team == 0)
    PartColumns<WIDTH>(column, joined, 0, 1, KILN_MIN(count, TEAMS))
        .template store<ELEMENT>(result, 0);
}
