// Attention, a block of scores at a time. A block is held as [key][query], so that a softmax runs
// down the lanes of a vector and never across them.

#define KILN_QUERIES 64
#define KILN_KEYS 192
#define KILN_WIDEST_HEAD 256
// Each buffer in the workspace holds this many floats.
#define KILN_ROOM ((KILN_WIDEST_HEAD + KILN_STRIP + 2) * KILN_KEYS)

// [batch, head, row, ...], whose last stride is 1.
typedef struct {
  f32* at;
  i64 batch_step;
  i64 head_step;
  i64 row_step;
} kiln_heads;

typedef struct {
  i64 heads, group, queries, keys, width;  // `group` heads of queries share one of keys
  f32 scale;
  int is_causal;
  kiln_heads query, key, value, mask, result, log_sum;
  kiln_heads result_gradient, query_gradient, key_gradient, value_gradient;
} kiln_attention;

// One block.
typedef struct {
  i64 batch, head, query, queries, key, keys;
} kiln_block;

static inline f32* kiln_row(kiln_heads x, i64 batch, i64 head, i64 row) {
  return x.at + batch * x.batch_step + head * x.head_step + row * x.row_step;
}
static inline kiln_operand kiln_at_queries(kiln_heads x, const kiln_block* block) {
  return (kiln_operand){kiln_row(x, block->batch, block->head, block->query), x.row_step, 1};
}
static inline kiln_operand kiln_at_keys(const kiln_attention* job, kiln_heads x,
                                        const kiln_block* block) {
  return (kiln_operand){kiln_row(x, block->batch, block->head / job->group, block->key), x.row_step,
                        1};
}
static inline kiln_operand kiln_turned(kiln_operand x) {
  return (kiln_operand){x.at, x.depth_step, x.row_step};
}
static inline f32* kiln_column(kiln_panels x, u64 column) {
  return x.at + column / KILN_PANEL * x.panel_step + column % KILN_PANEL;
}

// Scaled and masked. `peaks` rises to each query's largest. It uses the first two buffers.
static void kiln_score(const kiln_attention* job, const kiln_block* block, kiln_panels queries,
                       kiln_panels scores, vf32* peaks, f32* workspace) {
  const kiln_panels mask = kiln_packed_panels(workspace + KILN_ROOM, KILN_KEYS);
  kiln_multiply(kiln_at_keys(job, job->key, block), block->keys, queries, block->queries,
                job->width, scores, 0, workspace, (kiln_ahead){0});
  if (job->mask.at) {
    kiln_operand from = kiln_at_queries(job->mask, block);
    from.at += block->key;
    kiln_pack(from, block->queries, block->keys, mask);
  }
  for (i64 q = 0; q < block->queries; q += KILN_LANES, ++peaks) {
    f32* score = kiln_column(scores, q);
    const f32* bias = job->mask.at ? kiln_column(mask, q) : 0;
    const i64 last_seen = job->is_causal ? block->query + q - block->key : block->keys;
    vf32 peak = *peaks;
    for (i64 k = 0; k < block->keys; ++k, score += scores.row_step) {
      vf32 x = load_f32(score) * job->scale;
      if (bias) x += load_f32(bias + k * KILN_PANEL);
      if (k > last_seen)
        x = select_f32(lane_numbers() < (i32)(k - last_seen), splat_f32(-__builtin_inff()), x);
      store_f32(score, x);
      peak = vmax_f32(x, peak);
    }
    *peaks = peak;
  }
}

// From [width][query] to the block's rows of `to`.
static void kiln_write_queries(const kiln_attention* job, const kiln_block* block, kiln_panels from,
                               kiln_heads to, int adds, f32* stage) {
  for (i64 q = 0; q < block->queries; ++q) {
    if (q % KILN_PANEL == 0)
      kiln_transpose(kiln_column(from, q), from.row_step, job->width, KILN_PANEL, stage,
                     KILN_WIDEST_HEAD);
    f32* row = kiln_row(to, block->batch, block->head, block->query + q);
    const f32* own = stage + q % KILN_PANEL * KILN_WIDEST_HEAD;
    i64 d = 0;
    for (; d + KILN_LANES <= job->width; d += KILN_LANES)
      store_f32(row + d, adds ? load_f32(row + d) + load_f32(own + d) : load_f32(own + d));
    for (; d < job->width; ++d) row[d] = adds ? row[d] + own[d] : own[d];
  }
}

static inline void kiln_scale_columns(kiln_panels x, i64 rows, i64 column, vf32 factor) {
  f32* at = kiln_column(x, column);
  for (i64 row = 0; row < rows; ++row, at += x.row_step) store_f32(at, load_f32(at) * factor);
}

// A query that sees no key gets zeros.
static inline vf32 kiln_finite_peak(vf32 peak) {
  return select_f32(peak == -__builtin_inff(), splat_f32(0), peak);
}

// An item is a block of one head's queries.
__attribute__((noinline)) static void kiln_attend_block(const kiln_attention* job, i64 item,
                                                        f32* workspace) {
  const i64 blocks = (job->queries + KILN_QUERIES - 1) / KILN_QUERIES;
  kiln_block block = {item / blocks / job->heads, item / blocks % job->heads,
                      item % blocks * KILN_QUERIES};
  block.queries = kiln_least(job->queries - block.query, KILN_QUERIES);
  const i64 keys = job->is_causal ? kiln_least(job->keys, block.query + block.queries) : job->keys;
  const kiln_panels queries = kiln_packed_panels(workspace + 2 * KILN_ROOM, job->width);
  const kiln_panels scores = kiln_packed_panels(workspace + 3 * KILN_ROOM, KILN_KEYS);
  const kiln_panels sums = kiln_packed_panels(workspace + 4 * KILN_ROOM, job->width + KILN_STRIP);
  vf32 peaks[KILN_QUERIES / KILN_LANES], before[KILN_QUERIES / KILN_LANES],
      totals[KILN_QUERIES / KILN_LANES];
  for (int v = 0; v < KILN_QUERIES / KILN_LANES; ++v)
    before[v] = peaks[v] = splat_f32(-__builtin_inff()), totals[v] = splat_f32(0);
  kiln_pack(kiln_at_queries(job->query, &block), block.queries, job->width, queries);
  for (; block.key == 0 || block.key < keys; block.key += KILN_KEYS) {
    block.keys = kiln_least(keys - block.key, KILN_KEYS);
    kiln_score(job, &block, queries, scores, peaks, workspace);
    for (i64 v = 0; v * KILN_LANES < block.queries; ++v) {
      const vf32 peak = kiln_finite_peak(peaks[v]), fading = vexp_f32(before[v] - peak);
      vf32 total = splat_f32(0);
      f32* score = kiln_column(scores, v * KILN_LANES);
      for (i64 k = 0; k < block.keys; ++k, score += KILN_PANEL) {
        const vf32 weight = vexp_f32(load_f32(score) - peak);
        store_f32(score, weight);
        total += weight;
      }
      before[v] = peaks[v];
      totals[v] = totals[v] * fading + total;
      if (block.key != 0) kiln_scale_columns(sums, job->width, v * KILN_LANES, fading);
    }
    kiln_multiply(kiln_turned(kiln_at_keys(job, job->value, &block)), job->width, scores,
                  block.queries, block.keys, sums, block.key != 0, workspace, (kiln_ahead){0});
  }
  for (i64 v = 0; v * KILN_LANES < block.queries; ++v) {
    const vf32 total = select_f32(totals[v] == 0, splat_f32(1), totals[v]);
    kiln_scale_columns(sums, job->width, v * KILN_LANES, 1 / total);
    if (job->log_sum.at) peaks[v] = kiln_finite_peak(peaks[v]) + vlog_f32(total);
  }
  for (i64 q = 0; job->log_sum.at && q < block.queries; ++q)
    *kiln_row(job->log_sum, block.batch, block.head, block.query + q) = ((const f32*)peaks)[q];
  if (job->result.at) kiln_write_queries(job, &block, sums, job->result, 0, workspace);
}

// Turns one query's scores into weights that are yet to be divided by their total.
static inline f32 kiln_weigh_keys(const kiln_attention* job, f32* scores, const f32* mask) {
  i64 k = 0;
  for (; k + KILN_LANES <= job->keys; k += KILN_LANES)
    store_f32(scores + k,
              load_f32(scores + k) * job->scale + (mask ? load_f32(mask + k) : splat_f32(0)));
  for (; k < job->keys; ++k) scores[k] = scores[k] * job->scale + (mask ? mask[k] : 0);
  store_f32(scores + k, splat_f32(-__builtin_inff()));
  vf32 peaks = splat_f32(-__builtin_inff()), totals = splat_f32(0);
  for (k = 0; k < job->keys; k += KILN_LANES) peaks = vmax_f32(load_f32(scores + k), peaks);
  f32 largest = peaks[0], total = 0;
  KILN_EACH_LANE(lane) largest = max_f32(largest, peaks[lane]);
  const vf32 peak = kiln_finite_peak(splat_f32(largest));
  for (k = 0; k < job->keys; k += KILN_LANES) {
    const vf32 weight = vexp_f32(load_f32(scores + k) - peak);
    store_f32(scores + k, weight);
    totals += weight;
  }
  KILN_EACH_LANE(lane) total += totals[lane];
  return total == 0 ? 1 : total;
}

// An item is one head, whose few queries would not fill a vector. Scores are held as [query][key].
__attribute__((noinline)) static void kiln_attend_thinly(const kiln_attention* job, i64 item,
                                                         f32* workspace) {
  const kiln_block block = {item / job->heads, item % job->heads};
  const i64 pitch = (job->keys + 2 * KILN_LANES) & -KILN_LANES;
  f32 *sums = workspace, *scores = workspace + KILN_ROOM, totals[KILN_FEW];
  kiln_clear_sums(scores, pitch, job->queries, job->keys);
  kiln_thin_along_f32(&(kiln_thin){kiln_at_keys(job, job->key, &block).at, job->key.row_step,
                                   job->keys, kiln_at_queries(job->query, &block), job->queries,
                                   job->width, scores, pitch});
  for (i64 q = 0; q < job->queries; ++q) {
    totals[q] = kiln_weigh_keys(job, scores + q * pitch,
                                job->mask.at ? kiln_row(job->mask, block.batch, block.head, q) : 0);
  }
  kiln_clear_sums(sums, KILN_WIDEST_HEAD, job->queries, job->width);
  kiln_thin_across_f32(&(kiln_thin){kiln_at_keys(job, job->value, &block).at,
                                    job->value.row_step,
                                    job->width,
                                    {scores, pitch, 1},
                                    job->queries,
                                    job->keys,
                                    sums,
                                    KILN_WIDEST_HEAD});
  for (i64 q = 0; q < job->queries; ++q, sums += KILN_WIDEST_HEAD) {
    f32* row = kiln_row(job->result, block.batch, block.head, q);
    const f32 share = 1 / totals[q];
    for (i64 d = 0; d < job->width; ++d) row[d] = sums[d] * share;
  }
}

// A backward makes the scores again in tiles, and they must round as they did for `log_sum`.
KILN_SPECIALIZED void kiln_attend_heads(const kiln_attention* job, i64 item, f32* workspace) {
  const int is_thin = job->queries <= KILN_FEW / 2 && !job->is_causal && job->keys <= KILN_ROOM &&
                      job->result.at && !job->log_sum.at;
  is_thin ? kiln_attend_thinly(job, item, workspace) : kiln_attend_block(job, item, workspace);
}

// With one query each, as in decoding, the heads of a group make up a block.
KILN_SPECIALIZED void kiln_attend(const kiln_attention* job, i64 item, f32* workspace) {
  if (job->queries != 1 || job->is_causal || job->group > KILN_QUERIES)
    return kiln_attend_heads(job, item, workspace);
  if (item % job->group != 0) return;
  kiln_attention block = *job;
  block.heads /= job->group, block.queries = job->group, block.group = 1;
  kiln_heads* const by_query[] = {&block.query, &block.mask, &block.result, &block.log_sum};
  for (int k = 0; k < 4; ++k)
    by_query[k]->row_step = by_query[k]->head_step, by_query[k]->head_step *= job->group;
  kiln_attend_heads(&block, item / job->group, workspace);
}

// Adds to the gradients of the block's queries, and of its keys and values in the workspace.
static inline void kiln_differentiate_block(const kiln_attention* job, const kiln_block* block,
                                            kiln_panels for_keys, kiln_panels for_values,
                                            f32* workspace) {
  const i64 width = job->width, pitch = KILN_QUERIES + 16;
  const kiln_operand query = kiln_at_queries(job->query, block),
                     gradient = kiln_at_queries(job->result_gradient, block);
  const kiln_panels narrow = kiln_packed_panels(workspace + 2 * KILN_ROOM, width + KILN_STRIP);
  const kiln_panels wide = kiln_packed_panels(workspace + 2 * KILN_ROOM, KILN_QUERIES);
  const kiln_panels weights = kiln_plain_panels(workspace + 3 * KILN_ROOM, pitch);
  const kiln_panels slopes = kiln_plain_panels(workspace + 4 * KILN_ROOM, pitch);
  vf32 unused[KILN_QUERIES / KILN_LANES] = {0};
  f32 log_sums[KILN_QUERIES] = {0}, means[KILN_QUERIES] = {0};
  for (i64 q = 0; q < block->queries; ++q) {
    const f32 *result = kiln_row(job->result, block->batch, block->head, block->query + q),
              *own = gradient.at + q * gradient.row_step;
    vf32 sum = splat_f32(0);
    i64 d = 0;
    for (; d + KILN_LANES <= width; d += KILN_LANES)
      sum += load_f32(result + d) * load_f32(own + d);
    for (; d < width; ++d) means[q] += result[d] * own[d];
    KILN_EACH_LANE(k) means[q] += sum[k];
    log_sums[q] = *kiln_row(job->log_sum, block->batch, block->head, block->query + q);
  }
  kiln_pack(query, block->queries, width, narrow);
  kiln_score(job, block, narrow, weights, unused, workspace);
  kiln_pack(gradient, block->queries, width, narrow);
  kiln_multiply(kiln_at_keys(job, job->value, block), block->keys, narrow, block->queries, width,
                slopes, 0, workspace, (kiln_ahead){0});
  for (i64 k = 0; k < block->keys; ++k) {
    for (i64 q = 0; q < block->queries; q += KILN_LANES) {
      const vf32 weight = vexp_f32(load_f32(weights.at + k * pitch + q) - load_f32(log_sums + q));
      store_f32(weights.at + k * pitch + q, weight);
      store_f32(slopes.at + k * pitch + q,
                weight * (load_f32(slopes.at + k * pitch + q) - load_f32(means + q)) * job->scale);
    }
  }
  kiln_pack(kiln_turned(gradient), width, block->queries, wide);
  kiln_multiply((kiln_operand){weights.at, pitch, 1}, block->keys, wide, width, block->queries,
                for_values, 1, workspace, (kiln_ahead){0});
  kiln_pack(kiln_turned(query), width, block->queries, wide);
  kiln_multiply((kiln_operand){slopes.at, pitch, 1}, block->keys, wide, width, block->queries,
                for_keys, 1, workspace, (kiln_ahead){0});
  if (!job->query_gradient.at) return;
  kiln_multiply(kiln_turned(kiln_at_keys(job, job->key, block)), width, slopes, block->queries,
                block->keys, narrow, 0, workspace, (kiln_ahead){0});
  kiln_write_queries(job, block, narrow, job->query_gradient, block->key != 0, workspace);
}

// An item is one head of keys, so no two items add to one gradient.
static inline void kiln_attend_backward(const kiln_attention* job, i64 item, f32* workspace) {
  const i64 key_heads = job->heads / job->group, key_head = item % key_heads;
  const i64 pitch = (job->width + KILN_LANES - 1) & -KILN_LANES;
  const kiln_heads gradients[2] = {job->key_gradient, job->value_gradient};
  const kiln_panels sums[2] = {kiln_plain_panels(workspace + 5 * KILN_ROOM, pitch),
                               kiln_plain_panels(workspace + 6 * KILN_ROOM, pitch)};
  for (kiln_block block = {item / key_heads}; block.key == 0 || block.key < job->keys;
       block.key += KILN_KEYS) {
    block.keys = kiln_least(job->keys - block.key, KILN_KEYS);
    for (int which = 0; which < 2; ++which)
      __builtin_memset(sums[which].at, 0, KILN_KEYS * pitch * sizeof(f32));
    for (block.head = key_head * job->group; block.head < (key_head + 1) * job->group;
         ++block.head) {
      for (block.query = job->is_causal ? block.key : 0; block.query < job->queries;
           block.query += KILN_QUERIES) {
        block.queries = kiln_least(job->queries - block.query, KILN_QUERIES);
        kiln_differentiate_block(job, &block, sums[0], sums[1], workspace);
      }
    }
    for (int which = 0; which < 2; ++which) {
      for (i64 k = 0; gradients[which].at && k < block.keys; ++k)
        __builtin_memcpy(kiln_row(gradients[which], block.batch, key_head, block.key + k),
                         sums[which].at + k * pitch, job->width * sizeof(f32));
    }
  }
}
