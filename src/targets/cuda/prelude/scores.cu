// What both kinds of kernel for attention know of its scores. A warp has 16 rows of its own, and
// visits the others a tile at a time. A lane has two of those rows, which are eight apart.

// From a head's first row. The last stride is 1.
template <typename T>
struct Rows {
  T* data;
  i64 stride;
};

struct HeadPlace {
  i32 sample, number;
};

// So many heads of a `group` share their rows. One that is not given has no data.
template <typename T>
struct Heads {
  T* data = nullptr;
  i64 by_sample = 0, by_head = 0, by_row = 0;
  i32 group = 1;

  __device__ __forceinline__ Rows<T> of(HeadPlace at) const {
    return {data + at.sample * by_sample + (u32)at.number / group * by_head, by_row};
  }
  __device__ __forceinline__ T* row(HeadPlace at, i32 number) const {
    return of(at).data + number * by_row;
  }
};

struct Unmodified {
  static constexpr bool kIsGiven = false;
};

// The user's function of a score, and its derivative.
template <typename Function, typename Derivative>
struct Modifier {
  static constexpr bool kIsGiven = true;
  const Function& function;
  const Derivative& derivative;
};

template <typename Function, typename Derivative>
KILN_INLINE Modifier<Function, Derivative> modified_by(const Function& function,
                                                       const Derivative& derivative) {
  return {function, derivative};
}

// What a mask shows. Each score has a bit, and each square of 64 by 64 a cell. Cells that show
// nothing are left out only if `may_skip` is given, and true.
struct Sight {
  static constexpr u32 kShows = 1, kChanges = 2;

  Heads<const u32> bits;  // with a row for each 32 keys, and a word in that for each query
  Heads<const u8> cells;
  const u8* may_skip;
};

// The tiles from `begin` to `end` that so many CELLS of own rows must visit.
template <bool HAS_CELLS, int CELLS, int LINES, bool OWNS_KEYS>
struct Visits {
  const Rows<const u8> cells;
  const u8* const may_skip;
  const i32 own_first, own_count, end;
  i32 first;
  bool is_changed = true;  // by the mask
  // A lane looks at each of 32 tiles at once.
  i32 first_known;
  u32 waiting = 0, changed = 0;

  __device__ __forceinline__ Visits(const Sight& sight, HeadPlace head, i32 own_first,
                                    i32 own_count, i32 begin, i32 end)
      : cells(sight.cells.of(head)),
        may_skip(sight.may_skip),
        own_first(own_first),
        own_count(own_count),
        end(end),
        first((begin / LINES - 1) * LINES),
        first_known((begin / LINES - 32) * LINES) {}

  __device__ __forceinline__ void look() {
    const i32 tile = first_known + threadIdx.x % 32 * LINES;
    u32 found = may_skip != nullptr && *may_skip ? 0 : Sight::kShows;
#pragma unroll
    for (int k = 0; k < CELLS * ((LINES + 63) / 64); ++k) {
      const u32 own = KILN_MIN(own_first + k % CELLS * 64, own_count - 1);
      const u32 other = KILN_MIN(tile + k / CELLS * 64, end - 1);
      found |=
          cells
              .data[(OWNS_KEYS ? other : own) / 64 * cells.stride + (OWNS_KEYS ? own : other) / 64];
    }
    waiting = __ballot_sync(0xffffffff, tile < end && found & Sight::kShows);
    changed = __ballot_sync(0xffffffff, found & Sight::kChanges);
  }

  __device__ __forceinline__ bool next() {
    if constexpr (!HAS_CELLS) return (first += LINES) < end;
    while (waiting == 0) {
      if ((first_known += 32 * LINES) >= end) return false;
      look();
    }
    const int k = __ffs(waiting) - 1;
    waiting &= waiting - 1;
    first = first_known + k * LINES;
    is_changed = changed >> k & 1;
    return true;
  }
};

// The bits of a lane's two rows, for the others `from` one on, up to the end of so many WORDS.
template <int WORDS, bool OWNS_KEYS>
struct Seen {
  u32 words[2][WORDS];

  __device__ __forceinline__ Seen(Rows<const u32> bits, bool is_changed, i32 row, i32 from,
                                  i32 queries, i32 keys) {
    const u32 lane = threadIdx.x % 32;
    const auto word_at = [&](i32 query, i32 key) {
      return bits
          .data[(u32)KILN_MIN(key, keys - 1) / 32 * bits.stride + KILN_MIN(query, queries - 1)];
    };
#pragma unroll
    for (int k = 0; k < 2 * WORDS; ++k) words[k % 2][k / 2] = ~0u;
    if (!is_changed) return;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      const i32 start = (from & ~31) + 32 * word;
      if constexpr (OWNS_KEYS) {
        // The warp turns a square of bits: each exchange swaps its two corners of that size.
        u32 own = word_at(start + lane, row & ~15);
#pragma unroll
        for (u32 size = 16, low = 0xffff; size > 0; size /= 2, low ^= low << size) {
          const u32 other = __shfl_xor_sync(0xffffffff, own, size);
          own = lane & size ? (own & ~low) | (other >> size & low)
                            : (own & low) | (other << size & ~low);
        }
        words[0][word] = __shfl_sync(0xffffffff, own, row % 32);
        words[1][word] = __shfl_sync(0xffffffff, own, row % 32 + 8);
      } else {
        words[0][word] = word_at(row, start), words[1][word] = word_at(row + 8, start);
      }
      words[0][word] >>= from & 31, words[1][word] >>= from & 31;
    }
  }

  __device__ __forceinline__ bool has(int own, int other) const {
    return words[own][other / 32] >> other % 32 & 1;
  }
};

constexpr f32 kLog2E = 1.44269504f;

KILN_INLINE f32 infinity() { return f32_from_bits(0x7f800000); }
KILN_INLINE f32 weight_of(f32 score, f32 shift, f32 rest = 0) {
  return quick_exp2(fmaf(score - shift, kLog2E, -rest));
}

// Over the four lanes that share a row.
KILN_INLINE f32 highest_in_row(f32 x) {
  reduce_row<4, 1, 1>(&x, nullptr, [](f32 a, f32 b) { return fmaxf(a, b); });
  return x;
}
KILN_INLINE f32 sum_of_row(f32 x) {
  sum_row<4, 1, 1>(&x, nullptr);
  return x;
}

// The first two lanes of a quad store it, for one row each. A vast score would swallow the rest of
// its log-sum-exp, so that is kept apart if it has a place.
KILN_INLINE void store_log_sum(Rows<f32> log_sum, Rows<f32> log_rest, i32 query, i32 queries,
                               f32 highest, f32 total) {
  if (log_sum.data == nullptr || query >= queries || threadIdx.x % 4 >= 2) return;
  const f32 rest = log2f(total);
  if (log_rest.data != nullptr) log_rest.data[query * log_rest.stride] = rest;
  log_sum.data[query * log_sum.stride] =
      log_rest.data != nullptr && rest == rest ? highest : fmaf(rest, 1 / kLog2E, highest);
}

// What the backward knows of a query. `overlap` is that of its result with the result's gradient.
struct QueryNumbers {
  f32 shift, rest, overlap;
};

struct SavedNumbers {
  Heads<const f32> log_sum, log_rest, overlap;

  // The shift is infinite, so that the weights are zero, if it sees no key or is past the end.
  template <bool HAS_REST>
  __device__ __forceinline__ QueryNumbers of(HeadPlace head, i32 query, i32 queries) const {
    const auto read = [&](const Heads<const f32>& all) {
      return all.of(head).data[KILN_MIN(query, queries - 1) * all.by_row];
    };
    const f32 shift = read(log_sum), rest = HAS_REST ? read(log_rest) : 0;
    const bool is_blind = query >= queries || shift == -infinity();
    return {is_blind ? infinity() : shift, is_blind ? 0 : rest, read(overlap)};
  }
};

// Where a score lies. `head` counts through the samples.
struct ScorePlace {
  i32 head, query, key;
  bool is_seen;
};

// Turns a score into its weight, and the weight's gradient into the score's. Gives the gradient of
// what the function made of the score.
template <bool MAY_HIDE, typename Modifying>
KILN_INLINE f32 weigh_modified(const Modifying& modifier, f32& weight, f32& slope, ScorePlace at,
                               i32 queries, i32 keys, QueryNumbers numbers) {
  const bool is_inside = !MAY_HIDE || (at.query < queries && at.key < keys);
  at.is_seen |= !MAY_HIDE;
  const i32 query = KILN_MIN(at.query, queries - 1), key = KILN_MIN(at.key, keys - 1);
  const f32 score = weight;
  modifier.function(weight, at.head, query, key, score, 0, at.is_seen);
  weight = weight_of(is_inside && at.is_seen ? weight : -infinity(), numbers.shift, numbers.rest);
  const f32 of_modified = weight * (slope - numbers.overlap);
  modifier.derivative(slope, at.head, query, key, score, of_modified, at.is_seen);
  if (!is_inside) slope = 0;
  return of_modified;
}
