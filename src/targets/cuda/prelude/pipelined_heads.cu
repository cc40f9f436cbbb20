// What a warpgroup of a HeadPipeline does with an item, forward and backward.
//
// The backward has items of queries and items of keys. So the weights are computed twice, but no
// sum is shared between blocks, and the bits repeat.

template <typename Form, typename Modifying>
struct PipelinedAttention {
  typedef HeadPipeline<Form> P;
  static constexpr int kCount = P::kLines / 2;

  P& pipeline;
  const Modifying& modifier;
  const HeadPlace head;
  const i32 first;
  f32 highest[2] = {-infinity(), -infinity()};
  f32 total[2] = {};
  typename P::Sums sums = {};

  // Turns the scores into weights, and brings the sums so far to the same scale.
  __device__ __forceinline__ void weigh(typename P::Scores& scores, const typename P::Tiles& tiles,
                                        const typename P::Bits& bits) {
    const HeadJob& job = pipeline.job;
    P::settle_all(scores);
    pipeline.adjust(scores, tiles);
    pipeline.release(0);
    if constexpr (Modifying::kIsGiven) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        const ScorePlace at = pipeline.place_of(head, first, tiles.first, bits, k);
        modifier.function(scores[k], at.head, KILN_MIN(at.query, job.queries - 1),
                          KILN_MIN(at.key, job.keys - 1), scores[k], 0, at.is_seen);
      }
    }
    P::fill_unseen(scores, tiles, bits, -infinity());
    pipeline.hide_later_keys(scores, first, tiles.first);
    f32 peaks[4] = {scores[0], scores[1], scores[2], scores[3]}, shifts[2], corrections[2],
        parts[4];
#pragma unroll
    for (int k = 4; k < kCount; ++k) peaks[k % 4] = fmaxf(peaks[k % 4], scores[k]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const f32 own = highest_in_row(fmaxf(peaks[2 * row], peaks[2 * row + 1]));
      const f32 peak = fmaxf(highest[row], Form::kIsPlain ? own * (job.scale * kLog2E) : own);
      shifts[row] = peak == -infinity() ? 0 : peak;
      corrections[row] = quick_exp2((highest[row] - shifts[row]) * (Form::kIsPlain ? 1 : kLog2E));
      highest[row] = peak;
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      scores[k] = pipeline.weight(scores[k], shifts[P::row_of(k)]);
      parts[k % 4] = k < 4 ? scores[k] : parts[k % 4] + scores[k];
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      total[row] = fmaf(total[row], corrections[row], parts[2 * row] + parts[2 * row + 1]);
#pragma unroll
    for (int k = 0; k < 32 * P::kBoxes; ++k) {
      if (P::column_of(k) < P::kWidth) sums[k] *= corrections[P::row_of(k)];
    }
    P::settle_all(sums);
  }

  __device__ __forceinline__ void take(const typename P::Tiles& tiles) {
    typename P::Scores scores;
    typename P::Weights weights;
    pipeline.await(0);
    pipeline.score(scores, 0);
    const typename P::Bits bits = pipeline.bits_of(head, first, tiles);
    wait_for_products<0>();
    weigh(scores, tiles, bits);
    P::narrow(weights, scores);
    pipeline.await(1);
    pipeline.add_weighted(sums, weights, 1);
    wait_for_products<0>();
    P::settle_all(sums);
    pipeline.release(1);
    pipeline.stage.advance();
  }

  template <typename Result>
  __device__ __forceinline__ void run(Heads<Result> result, Heads<f32> log_sum,
                                      Heads<f32> log_rest) {
    pipeline.await_own();
#pragma unroll 1
    for (typename P::Tiles tiles = pipeline.tiles_of(head, first); tiles.next();)
      pipeline.takes(first, tiles) ? take(tiles) : pipeline.pass();
    pipeline.release_own();

    // A query that sees no key gives zeros, or else NaN.
    const auto checked = [](f32 whole) {
      return Form::kIsUnsafe && whole == 0 ? f32_from_bits(0x7fc00000) : whole;
    };
    const f32 wholes[] = {checked(sum_of_row(total[0])), checked(sum_of_row(total[1]))};
    const auto inverse = [](f32 whole) { return choose(whole == 0, 0, __fdividef(1, whole)); };
    pipeline.store(result.of(head), first, sums, {inverse(wholes[0]), inverse(wholes[1])});
    const bool is_lower = threadIdx.x % 2;
    store_log_sum(log_sum.of(head), log_rest.of(head), pipeline.own_row(first) + 8 * is_lower,
                  pipeline.job.queries,
                  (is_lower ? highest[1] : highest[0]) * (Form::kIsPlain ? 1 / kLog2E : 1),
                  is_lower ? wholes[1] : wholes[0]);
    __syncwarp();
  }
};

// The sums are the gradients of the item's own tensors. Queries have only the first.
template <typename Form, typename Modifying>
struct PipelinedBackward {
  typedef HeadPipeline<Form> P;
  static constexpr int kCount = P::kLines / 2;

  P& pipeline;
  const Modifying& modifier;
  HeadPlace head;
  const i32 first;
  QueryNumbers own_numbers[2];
  typename P::Sums sums[P::kOwnsKeys ? 2 : 1] = {};

  __device__ __forceinline__ QueryNumbers numbers_of(int k) const {
    if constexpr (!P::kOwnsKeys) return own_numbers[P::row_of(k)];
    const auto read = [&](int which) {
      const f32* const all = pipeline.memory->numbers[pipeline.stage.at][which];
      return ((const Pack<f32, 2>*)(all + k / 4 * 8 + P::own_column()))->lane[k % 2];
    };
    return {read(0), Form::kHasRest ? read(2) : 0, read(1)};
  }

  // Most tiles hide nothing, and own rows past the end are never stored.
  template <bool MAY_HIDE>
  __device__ __forceinline__ void modify(typename P::Scores& weights, typename P::Scores& slopes,
                                         typename P::Scores& of_modified,
                                         const typename P::Tiles& tiles,
                                         const typename P::Bits& bits) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      of_modified[k] = weigh_modified<MAY_HIDE>(
          modifier, weights[k], slopes[k], pipeline.place_of(head, first, tiles.first, bits, k),
          pipeline.job.queries, pipeline.job.keys, numbers_of(k));
    }
  }

  // Leaves the weights, and the scores' gradients. Any `for_modified` gets the softmax's gradient.
  __device__ __forceinline__ void weigh(typename P::Scores& weights, typename P::Scores& slopes,
                                        const typename P::Tiles& tiles, Rows<f32> for_modified) {
    const HeadJob& job = pipeline.job;
    pipeline.await(0);
    pipeline.score(weights, 0);
    pipeline.await(1);
    pipeline.score(slopes, 1);
    const typename P::Bits bits = pipeline.bits_of(head, first, tiles);
    wait_for_products<Modifying::kIsGiven ? 0 : 1>();
    P::settle_all(weights);
    pipeline.adjust(weights, tiles);
    if constexpr (!Modifying::kIsGiven) {
      P::fill_unseen(weights, tiles, bits, -infinity());
      pipeline.hide_later_keys(weights, first, tiles.first);
#pragma unroll
      for (int k = 0; k < kCount; ++k)
        weights[k] = pipeline.weight(weights[k], numbers_of(k).shift, numbers_of(k).rest);
      pipeline.finish_first(weights);
      wait_for_products<0>();
    }
    P::settle_all(slopes);
    typename P::Scores of_modified;
    if constexpr (!Modifying::kIsGiven) {
#pragma unroll
      for (int k = 0; k < kCount; ++k)
        of_modified[k] = slopes[k] = weights[k] * (slopes[k] - numbers_of(k).overlap);
      P::fill_unseen(slopes, tiles, bits, 0);
    } else if ((Form::kHasBits && tiles.is_changed) ||
               tiles.first + P::kLines > (P::kOwnsKeys ? job.queries : job.keys)) {
      modify<true>(weights, slopes, of_modified, tiles, bits);
    } else {
      modify<false>(weights, slopes, of_modified, tiles, bits);
    }
    if (for_modified.data == nullptr) return;
    pipeline.store(Rows<f32>{for_modified.data + tiles.first, for_modified.stride}, first,
                   of_modified, {1, 1}, job.keys - tiles.first);
  }

  __device__ __forceinline__ void take(const typename P::Tiles& tiles, Rows<f32> for_modified) {
    typename P::Scores weights, slopes;
    typename P::Weights narrow_weights, narrow_slopes;
    weigh(weights, slopes, tiles, for_modified);
    P::narrow(narrow_slopes, slopes);
    if constexpr (P::kOwnsKeys) P::narrow(narrow_weights, weights);
    pipeline.add_weighted(sums[0], narrow_slopes, 0);
    if constexpr (P::kOwnsKeys) pipeline.add_weighted(sums[1], narrow_weights, 1);
    wait_for_products<0>();
    pipeline.release(0);
    pipeline.release(1);
    pipeline.stage.advance();
  }

  // The second result is the values' gradient, or for queries the softmax's.
  template <typename Second>
  __device__ __forceinline__ void run(Heads<u16> for_first, Heads<Second> for_second) {
    const HeadPlace start = head;
    Rows<f32> for_modified{};
    if constexpr (!P::kOwnsKeys) {
      for_modified = for_second.of(head);
      for (int row = 0; row < 2; ++row)
        own_numbers[row] = pipeline.numbers_of(head, pipeline.own_row(first) + 8 * row);
    }
    pipeline.await_own();
#pragma unroll 1
    for (i32 member = 0; member < pipeline.job.members; ++member, ++head.number) {
#pragma unroll 1
      for (typename P::Tiles tiles = pipeline.tiles_of(head, first); tiles.next();)
        pipeline.takes(first, tiles) ? take(tiles, for_modified) : pipeline.pass();
    }
    pipeline.release_own();
    const f32 scale = pipeline.job.scale;
    P::settle_all(sums[0]);
    pipeline.store(for_first.of(start), first, sums[0], {scale, scale});
    if constexpr (P::kOwnsKeys) {
      P::settle_all(sums[1]);
      pipeline.store(for_second.of(start), first, sums[1], {1, 1});
    }
  }
};
