// The instructions of src/targets/cuda/prelude/tiles.cu, with the layouts that NVIDIA's PTX manual
// gives. Include it after simt.h.
//
// A copy spoils its target at once, and fills it only when its thread waits for it. So one that
// starts too soon, or is read too soon, gives a wrong answer.
#pragma once

namespace simt {
namespace {

constexpr unsigned kChunkBytes = 16;
constexpr unsigned kMostCopies = 64;

struct Copy {
  void* to;
  const void* from;  // null for zeros
  unsigned group;
};

struct Copies {
  Copy pending[kMostCopies];
  unsigned count;
  unsigned groups;
};

inline Copies& OwnCopies() {
  static thread_local Copies copies[kMaxThreads];
  return copies[current.thread_index.x];
}

inline void RequireAligned(const void* address) {
  if (reinterpret_cast<size_t>(address) % kChunkBytes != 0) __builtin_trap();
}

inline void Complete(const Copy& copy) {
  if (copy.from != nullptr) {
    __builtin_memcpy(copy.to, copy.from, kChunkBytes);
  } else {
    __builtin_memset(copy.to, 0, kChunkBytes);
  }
}

struct Operands {
  unsigned a[4];
  unsigned b[2];
};

// `element(word, k)` is the k-th of the kPerWord elements in a register.
template <int kPerWord, typename Element>
void Multiply(float* upper, float* lower, const unsigned* a, const unsigned* b, Element element) {
  const Offer* offers = Exchange(Stop::kMultiply, Operands{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  const unsigned row = Lane() / 4;
  for (unsigned sum = 0; sum < 4; ++sum) {
    const unsigned column = Lane() % 4 * 2 + sum % 2;
    float& total = (sum < 2 ? upper : lower)[sum % 2];
    for (unsigned word = 0; word < 8; ++word) {
      const unsigned left = offers[4 * row + word % 4].As<Operands>().a[word / 4 * 2 + sum / 2];
      const unsigned right = offers[4 * column + word % 4].As<Operands>().b[word / 4];
      for (int k = 0; k < kPerWord; ++k) total += element(left, k) * element(right, k);
    }
  }
}

inline void LoadMatrices(unsigned* to, const void* chunk, bool transposes) {
  RequireAligned(chunk);
  const Offer* offers = Exchange(Stop::kLoadMatrices, chunk);
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    to[matrix] = 0;
    for (unsigned k = 0; k < 2; ++k) {
      const unsigned down = Lane() / 4;
      const unsigned across = Lane() % 4 * 2 + k;
      const Offer& row = offers[8 * matrix + (transposes ? across : down)];
      to[matrix] |= unsigned{row.As<const unsigned short*>()[transposes ? down : across]} << 16 * k;
    }
  }
}

}  // namespace
}  // namespace simt

// NOLINTBEGIN(readability-identifier-naming)

static inline void copy_chunk(void* to, const void* from, bool is_inside) {
  simt::Copies& own = simt::OwnCopies();
  if (own.count == simt::kMostCopies) __builtin_trap();
  simt::RequireAligned(to);
  if (is_inside) simt::RequireAligned(from);
  __builtin_memset(to, 0xff, simt::kChunkBytes);
  own.pending[own.count++] = {to, is_inside ? from : nullptr, own.groups};
}

static inline void end_copies() { ++simt::OwnCopies().groups; }

template <int kPending>
static void wait_for_copies() {
  simt::Copies& own = simt::OwnCopies();
  unsigned kept = 0;
  for (unsigned k = 0; k < own.count; ++k) {
    const simt::Copy copy = own.pending[k];
    if (own.groups - copy.group <= kPending) {
      own.pending[kept++] = copy;
    } else {
      simt::Complete(copy);
    }
  }
  own.count = kept;
}

static inline void load_matrices(unsigned* to, const void* chunk) {
  simt::LoadMatrices(to, chunk, false);
}
static inline void load_transposed(unsigned* to, const void* chunk) {
  simt::LoadMatrices(to, chunk, true);
}

static __noinline__ void multiply_bf16(float* upper, float* lower, const unsigned* a,
                                       const unsigned* b) {
  simt::Multiply<2>(upper, lower, a, b,
                    [](unsigned word, int k) { return __uint_as_float(word >> 16 * k << 16); });
}
static __noinline__ void multiply_f16(float* upper, float* lower, const unsigned* a,
                                      const unsigned* b) {
  simt::Multiply<2>(upper, lower, a, b, [](unsigned word, int k) -> float {
    return __builtin_bit_cast(_Float16, static_cast<unsigned short>(word >> 16 * k));
  });
}
static __noinline__ void multiply_tf32(float* upper, float* lower, const unsigned* a,
                                       const unsigned* b) {
  simt::Multiply<1>(upper, lower, a, b,
                    [](unsigned word, int /*k*/) { return __uint_as_float(word >> 13 << 13); });
}

static inline unsigned round_tf32(unsigned bits) {
  return isfinite(__uint_as_float(bits)) ? (bits + (1U << 12)) >> 13 << 13 : bits;
}

// NOLINTEND(readability-identifier-naming)
