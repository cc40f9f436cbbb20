// Attention on Hopper. A block stays on its multiprocessor, and takes one item after another. An
// item has 64 rows of one head for each warpgroup but the last, which has the copy engine bring
// those and then the other rows' tiles. While one warpgroup weighs its scores, another multiplies.

enum Side { kForward, kOfQueries, kOfKeys };

struct MappedHeads {
  const TensorMap* map;
  i32 group;  // as for Heads
  bool has_samples;
};

struct HeadJob {
  i32 samples, heads, queries, keys, blocks;
  i32 members;  // the heads of queries whose gradients an item of keys adds up
  f32 scale;
  // The scores are products of the first tensors, and their weights' gradients of the second.
  MappedHeads own[2], other[2], bias;
  Sight sight;
  SavedNumbers saved;
};

template <int SIZE>
struct Ring {
  u32 at = 0, phase = 0;

  __device__ __forceinline__ void advance() {
    phase ^= at == SIZE - 1;
    at = at == SIZE - 1 ? 0 : at + 1;
  }
};

// Calls `use(head, part)` for this block's items. If they ARE_UNEVEN, the first parts take longest.
// Each is then paired with its opposite in the next head, so that few heads are in the cache at
// once. The last rounds take what is left by size instead, forth and back over the blocks.
template <bool ARE_UNEVEN, typename Use>
KILN_INLINE void each_item(u32 heads, u32 parts, u32 blocks, Use use) {
  const u32 paired_rounds = ARE_UNEVEN ? (KILN_MAX(heads / 2 * parts / blocks, 1u) - 1) * 2 : 0;
  const u32 pairs = paired_rounds / 2 * blocks, first_left = pairs / parts * 2;
#pragma unroll 1
  for (u32 round = 0;; ++round) {
    u32 head, part;
    if (round < paired_rounds) {
      const u32 pair = round / 2 * blocks + blockIdx.x;
      head = pair / parts * 2 + round % 2;
      part = round % 2 ? parts - 1 - pair % parts : pair % parts;
    } else {
      const u32 left = heads - first_left, from = (round - paired_rounds) * blocks;
      const u32 k = from + (ARE_UNEVEN && round % 2 ? blocks - 1 - blockIdx.x : blockIdx.x);
      if (k >= left * parts) return;
      head = ARE_UNEVEN ? first_left + k % left : k / parts;
      part = ARE_UNEVEN ? k / left : k % parts;
      if (head / 2 * parts + (head % 2 ? parts - 1 - part : part) < pairs) continue;
    }
    use(head, part);
  }
}

// `Form` has the constants that are named below, and the two instructions for their sizes.
template <typename Form>
struct HeadPipeline {
  static constexpr Element kElement = (Element)Form::kElement;
  static constexpr int kWidth = Form::kWidth, kGroups = Form::kGroups, kLines = Form::kLines;
  static constexpr int kStages = Form::kStages, kOwnStages = Form::kOwnStages;
  static constexpr bool kOwnsKeys = (Side)Form::kSide == kOfKeys, kIsCausal = Form::kIsCausal;
  static constexpr int kOwnTensors = (Side)Form::kSide == kForward ? 1 : 2;
  // A precise weight is the sum of two 16-bit floats.
  static constexpr int kTerms = Form::kIsPrecise ? 2 : 1;

  static constexpr int kRows = 64 * kGroups, kBoxes = (kWidth + 63) / 64, kLineBytes = 128;
  static constexpr int kOwnLines = kBoxes * kRows, kTileLines = kBoxes * kLines;
  static constexpr int kBiasLines = Form::kHasBias ? kGroups * kLines : 0;

  // Of each eight columns, a lane has two neighbours in one row, and in the row eight below.
  typedef f32 Scores[kLines / 2];
  typedef f32 Sums[32 * kBoxes];
  typedef u32 Weights[kTerms][kLines / 4];
  typedef Visits<Form::kHasCells, kGroups, kLines, kOwnsKeys> Tiles;
  KILN_INLINE bool has_numbers(int part) { return kOwnsKeys && part == 0; }
  KILN_INLINE int row_of(int k) { return k / 2 % 2; }
  KILN_INLINE int column_of(int k) { return k / 4 * 8 + k % 2; }
  KILN_INLINE int own_column() { return threadIdx.x % 4 * 2; }

  // A stage has two parts: a tile of the first tensor with the bias, and one of the second.
  struct Memory {
    Chunk own[kOwnStages][kOwnTensors][8 * kOwnLines];
    Chunk stages[kStages][8 * (2 * kTileLines + kBiasLines)];
    f32 numbers[kStages][3][kOwnsKeys ? kLines : 4];
    u64 own_filled[kOwnStages], own_emptied[kOwnStages], filled[kStages][2], emptied[kStages][2];
  };

  const HeadJob& job;
  Memory* const memory = (Memory*)shared_memory();
  const int group = own_warpgroup();
  Ring<kOwnStages> own;
  Ring<kStages> stage;

  __device__ __forceinline__ HeadPipeline(const HeadJob& job) : job(job) {
    if (threadIdx.x == 0) {
      for (int k = 0; k < kOwnStages; ++k) {
        make_barrier(&memory->own_filled[k], 1);
        make_barrier(&memory->own_emptied[k], 4 * kGroups);
      }
      for (int k = 0; k < 2 * kStages; ++k) {
        make_barrier(&memory->filled[k / 2][k % 2], has_numbers(k % 2) ? 33 : 1);
        make_barrier(&memory->emptied[k / 2][k % 2], (has_numbers(k % 2) ? 128 : 4) * kGroups);
      }
      show_to_tensor_cores();
    }
    __syncthreads();
  }

  __device__ __forceinline__ i32 own_count() const { return kOwnsKeys ? job.keys : job.queries; }
  __device__ __forceinline__ i32 own_row(i32 first) const {
    return first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  }
  __device__ __forceinline__ Chunk* tile(u32 at, int part) const {
    return memory->stages[at] + 8 * kTileLines * part;
  }

  // Calls `use(head, first)`, with the item's first head of queries and its first row.
  template <typename Use>
  __device__ __forceinline__ void each_own(Use use) const {
    const u32 heads = job.heads / job.members, parts = (own_count() + kRows - 1) / kRows;
    each_item<kIsCausal || Form::kHasCells>(
        job.samples * heads, parts, job.blocks, [&](u32 head, u32 part) {
          use(HeadPlace{(i32)(head / heads), (i32)(head % heads * job.members)},
              (i32)(kOwnsKeys ? part : parts - 1 - part) * kRows);
        });
  }

  __device__ __forceinline__ Tiles tiles_of(HeadPlace head, i32 first) const {
    const i32 keys =
        kIsCausal ? KILN_MIN(job.keys, KILN_MIN(first + kRows, job.queries)) : job.keys;
    return Tiles(job.sight, head, first, own_count(), kOwnsKeys && kIsCausal ? first : 0,
                 kOwnsKeys ? job.queries : keys);
  }

  // The rest is for the warp that fetches.

  KILN_INLINE void fetch(Chunk* to, MappedHeads from, HeadPlace head, i32 column, int boxes,
                         i32 line, int lines, u64* barrier) {
#pragma unroll
    for (int box = 0; box < boxes; ++box) {
      copy_box<1>(to + 8 * lines * box, *from.map,
                  {column + 64 * box, line, (i32)((u32)head.number / from.group),
                   from.has_samples ? head.sample : 0},
                  barrier);
    }
  }

  __device__ __forceinline__ void fetch_own(HeadPlace head, i32 first) {
    u64* const barrier = &memory->own_filled[own.at];
    wait_for_phase(&memory->own_emptied[own.at], own.phase ^ 1);
    if (threadIdx.x % 32 == 0) {
      arrive_expecting(barrier, kOwnTensors * kOwnLines * kLineBytes);
#pragma unroll
      for (int k = 0; k < kOwnTensors; ++k)
        fetch(memory->own[own.at][k], job.own[k], head, 0, kBoxes, first, kRows, barrier);
    }
    own.advance();
  }

  // Gives the first part of the stage to the numbers of these queries.
  __device__ __forceinline__ void fetch_numbers(HeadPlace head, i32 first) {
    constexpr int kTurns = (kLines + 31) / 32;
    QueryNumbers numbers[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      numbers[turn] = numbers_of(head, first + 32 * turn + threadIdx.x % 32);
    wait_for_phase(&memory->emptied[stage.at][0], stage.phase ^ 1);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int line = 32 * turn + threadIdx.x % 32;
      if (line >= kLines) continue;
      memory->numbers[stage.at][0][line] = numbers[turn].shift;
      memory->numbers[stage.at][1][line] = numbers[turn].overlap;
      if constexpr (Form::kHasRest) memory->numbers[stage.at][2][line] = numbers[turn].rest;
    }
    arrive(&memory->filled[stage.at][0]);
  }

  __device__ __forceinline__ void fetch_stage(HeadPlace head, i32 first, const Tiles& tiles) {
    if constexpr (kOwnsKeys) fetch_numbers(head, tiles.first);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      u64* const barrier = &memory->filled[stage.at][part];
      const bool has_bias = Form::kHasBias && part == 0 && tiles.is_changed;
      if (!has_numbers(part)) wait_for_phase(&memory->emptied[stage.at][part], stage.phase ^ 1);
      if (threadIdx.x % 32 != 0) continue;
      arrive_expecting(barrier, (kTileLines + (has_bias ? kBiasLines : 0)) * kLineBytes);
      fetch(tile(stage.at, part), job.other[part], head, 0, kBoxes, tiles.first, kLines, barrier);
      if (has_bias && kOwnsKeys)
        fetch(tile(stage.at, 2), job.bias, head, first, kGroups, tiles.first, kLines, barrier);
      if (has_bias && !kOwnsKeys)
        fetch(tile(stage.at, 2), job.bias, head, tiles.first, kLines / 64, first, kRows, barrier);
    }
    stage.advance();
  }

  __device__ __forceinline__ void fetch_all() {
    if (threadIdx.x % 128 >= 32) return;
    each_own([&](HeadPlace head, i32 first) {
      fetch_own(head, first);
#pragma unroll 1
      for (i32 member = 0; member < job.members; ++member, ++head.number) {
#pragma unroll 1
        for (Tiles tiles = tiles_of(head, first); tiles.next();) fetch_stage(head, first, tiles);
      }
    });
  }

  // The rest is for the warpgroups that multiply.

  // Scores that nothing adjusts stay as the products leave them, and their shift is then in bits.
  __device__ __forceinline__ QueryNumbers numbers_of(HeadPlace head, i32 query) const {
    QueryNumbers numbers = job.saved.of<Form::kHasRest>(head, query, job.queries);
    if constexpr (Form::kIsPlain) numbers.shift *= kLog2E;
    return numbers;
  }
  __device__ __forceinline__ f32 weight(f32 score, f32 shift, f32 rest = 0) const {
    if constexpr (Form::kIsPlain) return quick_exp2(fmaf(score, job.scale * kLog2E, -shift));
    return weight_of(score, shift, rest);
  }

  __device__ __forceinline__ void await_own() {
    wait_for_phase(&memory->own_filled[own.at], own.phase);
  }
  __device__ __forceinline__ void release_own() {
    if (threadIdx.x % 32 == 0) arrive(&memory->own_emptied[own.at]);
    own.advance();
  }
  __device__ __forceinline__ void await(int part) {
    wait_for_phase(&memory->filled[stage.at][part], stage.phase);
  }
  // One lane speaks for its warp, but for the numbers, which each lane has read for itself.
  __device__ __forceinline__ void release(int part) {
    __syncwarp();
    if (has_numbers(part) || threadIdx.x % 32 == 0) arrive(&memory->emptied[stage.at][part]);
  }

  // Whether this warpgroup has any rows, from the item's `first` on, that can see the tile.
  __device__ __forceinline__ bool takes(i32 first, const Tiles& tiles) const {
    const i32 top = first + 64 * group;
    return top < own_count() &&
           (!kIsCausal || (kOwnsKeys ? tiles.first + kLines > top : tiles.first < top + 64));
  }
  __device__ __forceinline__ void pass() {
#pragma unroll
    for (int part = 0; part < 2; ++part) await(part), release(part);
    stage.advance();
  }

  template <typename T, int COUNT>
  KILN_INLINE void settle_all(T (&values)[COUNT]) {
#pragma unroll
    for (int k = 0; k < COUNT; ++k) settle(values[k]);
  }

  // The assembler would wait for the products under way before it worked on these, but it moves
  // nothing across a barrier's loop.
  __device__ __forceinline__ void finish_first(Scores& values) {
    settle_all(values);
    await(1);
  }

  // These two start a group of products.
  __device__ __forceinline__ void score(Scores& scores, int part) {
    const u64 left = describe_lines(memory->own[own.at][part] + 8 * 64 * group);
    const u64 right = describe_lines(tile(stage.at, part));
    begin_products();
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k)
      Form::score(scores, left + k / 4 * 8 * kRows + k % 4 * 2,
                  right + k / 4 * 8 * kLines + k % 4 * 2, k > 0);
    end_products();
  }
  __device__ __forceinline__ void add_weighted(Sums& sums, Weights& weights, int part) {
    const u64 right = describe_lines(tile(stage.at, part), kLines);
    begin_products();
#pragma unroll
    for (int k = 0; k < kTerms * kLines / 16; ++k)
      Form::add_weighted(sums, &weights[k % kTerms][k / kTerms * 4], right + k / kTerms * 128, 1);
    end_products();
  }

  KILN_INLINE void narrow(Weights& to, const Scores& from) {
#pragma unroll
    for (int k = 0; k < kLines / 4; ++k) {
      const u32 word = to[0][k] = narrow_pair<kElement>(from[2 * k], from[2 * k + 1]);
      if constexpr (kTerms == 2) {
        to[1][k] = narrow_pair<kElement>(from[2 * k] - half_of<kElement>(word, 0),
                                         from[2 * k + 1] - half_of<kElement>(word, 1));
      }
    }
#pragma unroll
    for (int term = 0; term < kTerms; ++term) settle_all(to[term]);
  }

  // Scales the scores, and adds any bias.
  __device__ __forceinline__ void adjust(Scores& scores, const Tiles& tiles) const {
    if constexpr (Form::kIsPlain) return;
#pragma unroll
    for (int k = 0; k < kLines / 2; ++k) scores[k] *= job.scale;
    if (!Form::kHasBias || !tiles.is_changed) return;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Chunk* const bias = tile(stage.at, 2);
#pragma unroll
    for (int step = 0; step < kLines / 16; ++step) {
      u32 words[4];
      if constexpr (kOwnsKeys) {
        load_transposed(words, bias + 8 * kLines * group +
                                   shuffled_chunk(16 * step + lane / 16 * 8 + lane % 8,
                                                  warp % 4 * 2 + lane / 8 % 2));
      } else {
        load_matrices(words, bias + 8 * kRows * (step / 4) +
                                 shuffled_chunk(16 * warp + lane % 16, step % 4 * 2 + lane / 16));
      }
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        f32& score = scores[8 * step + k];
        score += half_of<kElement>(words[k / 2], k % 2);
        if constexpr (Form::kRoundsBiased)
          score = kElement == kF16 ? round_f16(score) : round_bf16(score);
      }
    }
  }

  // Hides the keys that come after their queries, or after the end. Few tiles have any.
  __device__ __forceinline__ void hide_later_keys(Scores& scores, i32 first, i32 from) const {
    const i32 top = first + 64 * group, row = own_row(first), column = from + own_column();
    if (kOwnsKeys ? !kIsCausal || from >= top + 63
                  : from + kLines <= (kIsCausal ? KILN_MIN(job.keys, top + 1) : job.keys))
      return;
#pragma unroll
    for (int k = 0; k < kLines / 2; ++k) {
      const i32 own = row + 8 * row_of(k);
      const i32 end = kIsCausal ? KILN_MIN(job.keys, own + 1) : job.keys;
      if (kOwnsKeys ? column_of(k) < own - column : column_of(k) >= end - column)
        scores[k] = -infinity();
    }
  }

  typedef Seen<(kLines + 31) / 32, kOwnsKeys> Bits;
  __device__ __forceinline__ Bits bits_of(HeadPlace head, i32 first, const Tiles& tiles) const {
    return Bits(job.sight.bits.of(head), Form::kHasBits && tiles.is_changed, own_row(first),
                tiles.first + own_column(), job.queries, job.keys);
  }
  KILN_INLINE void fill_unseen(Scores& values, const Tiles& tiles, const Bits& bits, f32 filler) {
    if (!Form::kHasBits || !tiles.is_changed) return;
#pragma unroll
    for (int k = 0; k < kLines / 2; ++k) {
      if (!bits.has(row_of(k), column_of(k))) values[k] = filler;
    }
  }
  __device__ __forceinline__ ScorePlace place_of(HeadPlace head, i32 first, i32 from,
                                                 const Bits& bits, int k) const {
    const i32 own = own_row(first) + 8 * row_of(k), other = from + own_column() + column_of(k);
    return {head.sample * job.heads + head.number, kOwnsKeys ? other : own, kOwnsKeys ? own : other,
            bits.has(row_of(k), column_of(k))};
  }

  // Neighbouring lanes swap words, so that each store fills whole sectors.
  template <int COUNT>
  __device__ __forceinline__ void store(Rows<u16> to, i32 first, const f32 (&sums)[COUNT],
                                        const f32 (&factors)[2]) const {
    const bool is_odd = threadIdx.x % 2;
#pragma unroll
    for (int k = 0; k < kWidth / 8; ++k) {
      const i32 row = own_row(first) + k % 2 * 8;
      const f32 *pair = sums + k / 2 * 8 + k % 2 * 2, factor = factors[k % 2];
      const u32 left = narrow_pair<kElement>(pair[0] * factor, pair[1] * factor);
      const u32 right = narrow_pair<kElement>(pair[4] * factor, pair[5] * factor);
      const u32 other = __shfl_xor_sync(0xffffffff, is_odd ? left : right, 1);
      if (to.data == nullptr || row >= own_count()) continue;
      *(Pack<u32, 2>*)(to.data + row * to.stride + k / 2 * 16 + is_odd * 8 +
                       (threadIdx.x & 2) * 2) = {{is_odd ? other : left, is_odd ? right : other}};
    }
  }
  template <int COUNT>
  __device__ __forceinline__ void store(Rows<f32> to, i32 first, const f32 (&sums)[COUNT],
                                        const f32 (&factors)[2], i32 columns = kWidth) const {
#pragma unroll
    for (int k = 0; k < COUNT; k += 2) {
      const i32 row = own_row(first) + 8 * row_of(k);
      const f32 factor = factors[row_of(k)];
      if (to.data == nullptr || row >= own_count() || column_of(k) >= columns) continue;
      *(Pack<f32, 2>*)(to.data + row * to.stride + column_of(k) +
                       own_column()) = {{sums[k] * factor, sums[k + 1] * factor}};
    }
  }
};
