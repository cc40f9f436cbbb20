// Sorting, and the first `count` of a sorted row. NaN is the largest, and equals keep their order.
//
// The positions chosen so far are a heap with the last of them on top, so it takes no other memory.

#define KILN_DEFINE_SELECT(T)                                                                      \
  static inline int kiln_precedes_##T(const T* row, i64 a, i64 b, int descends) {                  \
    const T x = row[descends ? b : a], y = row[descends ? a : b];                                  \
    if (x < y || (y != y && x == x)) return 1;                                                     \
    return a < b && (x == y || (x != x && y != y));                                                \
  }                                                                                                \
  static inline void kiln_sink_##T(const T* row, i64* heap, i64 size, i64 at, i64 position,        \
                                   int descends) {                                                 \
    for (i64 child; (child = 2 * at + 1) < size; at = child) {                                     \
      child += child + 1 < size && kiln_precedes_##T(row, heap[child], heap[child + 1], descends); \
      if (kiln_precedes_##T(row, heap[child], position, descends)) break;                          \
      heap[at] = heap[child];                                                                      \
    }                                                                                              \
    heap[at] = position;                                                                           \
  }                                                                                                \
  static inline void kiln_select_##T(const T* row, i64 length, i64* heap, i64 count,               \
                                     int descends) {                                               \
    for (i64 k = count; k-- > 0;) kiln_sink_##T(row, heap, count, k, k, descends);                 \
    for (i64 k = count; count > 0 && k < length; ++k) {                                            \
      if (kiln_precedes_##T(row, k, heap[0], descends))                                            \
        kiln_sink_##T(row, heap, count, 0, k, descends);                                           \
    }                                                                                              \
    while (count-- > 1) {                                                                          \
      const i64 last = heap[0];                                                                    \
      kiln_sink_##T(row, heap, count, 0, heap[count], descends);                                   \
      heap[count] = last;                                                                          \
    }                                                                                              \
  }

KILN_DEFINE_SELECT(f32)
KILN_DEFINE_SELECT(f64)
KILN_DEFINE_SELECT(i64)
