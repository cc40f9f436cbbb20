// The gradients of attention, in float32. Scores are made again, a block at a time.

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
  kiln_multiply(kiln_at_keys(job, job->key, block), block->keys, narrow, block->queries, width,
                weights, 0, workspace, (kiln_ahead){0});
  kiln_mask_scores(job, block, weights, unused, workspace);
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
  kiln_write_queries(job, kiln_type_f32, block, narrow, job->query_gradient, block->key != 0,
                     workspace);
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
