// A recurrent layer's loop over time. Each step is a thin product, and then the cell's gates.

typedef enum { kiln_tanh_cell, kiln_relu_cell, kiln_gru_cell, kiln_lstm_cell } kiln_cell;

typedef struct {
  kiln_cell kind;
  i64 way;  // 1, or -1 to start from the last step
  i64 steps, sequences, width, gate_count;
  const f32 *gates, *weight, *bias, *hidden, *cell;
  f32 *states, *last_cell;  // either may be null
} kiln_recurrence;

static inline vf32 kiln_sigmoid(vf32 x) { return 1 / (1 + vexp_f32(-x)); }

// Rows have room for a last vector that runs past their end.
static inline void kiln_advance(kiln_cell kind, i64 width, const f32* given, const f32* fed_back,
                                f32* hidden, f32* cell) {
  for (i64 k = 0; k < width; k += KILN_LANES) {
#define KILN_GATE(n) (load_f32(given + (n) * width + k) + load_f32(fed_back + (n) * width + k))
    vf32 next = KILN_GATE(0);
    if (kind == kiln_lstm_cell) {
      const vf32 kept = kiln_sigmoid(KILN_GATE(1)) * load_f32(cell + k) +
                        kiln_sigmoid(next) * vtanh_f32(KILN_GATE(2));
      store_f32(cell + k, kept);
      next = kiln_sigmoid(KILN_GATE(3)) * vtanh_f32(kept);
    } else if (kind == kiln_gru_cell) {
      const vf32 news = vtanh_f32(load_f32(given + 2 * width + k) +
                                  kiln_sigmoid(next) * load_f32(fed_back + 2 * width + k));
      next = news + kiln_sigmoid(KILN_GATE(1)) * (load_f32(hidden + k) - news);
    } else {
      next = kind == kiln_tanh_cell ? vtanh_f32(next) : vmax_f32(next, splat_f32(0));
    }
    store_f32(hidden + k, next);
  }
}

__attribute__((noinline)) static void kiln_recur(const kiln_recurrence* job, i64 first, i64 stop,
                                                 f32* workspace) {
  const i64 width = job->width, gates = job->gate_count, pitch = gates + KILN_LANES;
  const u64 row_bytes = width * sizeof(f32);
  f32 *hidden = workspace, *cell = hidden + KILN_FEW * pitch, *sums = cell + KILN_FEW * pitch;
  f32* given = sums + KILN_FEW * pitch;
  for (; first < stop; first += KILN_FEW) {
    const i64 count = kiln_least(stop - first, KILN_FEW);
    for (i64 s = 0; s < count; ++s) {
      __builtin_memcpy(hidden + s * pitch, job->hidden + (first + s) * width, row_bytes);
      __builtin_memcpy(cell + s * pitch, job->cell + (first + s) * width, row_bytes);
    }
    for (i64 done = 0; done < job->steps; ++done) {
      const i64 row = (job->way > 0 ? done : job->steps - 1 - done) * job->sequences + first;
      for (i64 s = 0; s < count; ++s)
        __builtin_memcpy(sums + s * pitch, job->bias, gates * sizeof(f32));
      kiln_thin_along_f32(
          &(kiln_thin){job->weight, width, gates, {hidden, pitch, 1}, count, width, sums, pitch});
      for (i64 s = 0; s < count; ++s) {
        __builtin_memcpy(given, job->gates + (row + s) * gates, gates * sizeof(f32));
        kiln_advance(job->kind, width, given, sums + s * pitch, hidden + s * pitch,
                     cell + s * pitch);
        if (job->states)
          __builtin_memcpy(job->states + (row + s) * width, hidden + s * pitch, row_bytes);
      }
    }
    for (i64 s = 0; job->last_cell && s < count; ++s)
      __builtin_memcpy(job->last_cell + (first + s) * width, cell + s * pitch, row_bytes);
  }
}
