// How much GPU memory a graph may take for a buffer.
#pragma once

#include "base/integers.h"

namespace kiln {

// A graph's memory is held between calls. A step that works through a buffer this large takes far
// longer than its launch, so it stays outside, and the memory is PyTorch's again after it.
inline constexpr int64_t kLargestHeldBytes = int64_t{128} << 20;

// For a size that varies. It takes few values, so a graph serves a range of calls, and an allocator
// can use its blocks again. They are powers of two while that wastes little.
constexpr int64_t room_for(int64_t bytes) {
  constexpr int64_t kLeast = int64_t{64} << 10;
  constexpr int64_t kLargestDoubled = int64_t{64} << 20;
  const int64_t doubled = power_of_two(bytes, kLeast);
  return bytes <= kLargestDoubled ? doubled : round_up(bytes, doubled / 8);
}

}  // namespace kiln
