// Sorts rows on the CPU, and leaves equal values in the order in which eager leaves them.
#pragma once

#include "runtime/host.h"

namespace kiln {

// Eager calls the standard library's algorithms, so the same ones break ties in the same way.
// Programs hold these numbers.
enum class Ranking : uint8_t {
  kStable = 0,
  kUnstable = 1,
  kUnstableUnlessLong = 2,  // for one row of integers, which eager then sorts by radix
  kFirst = 3,
  kFirstInAnyOrder = 4,
};

inline constexpr int64_t kShortestRadixSort = 32768;

// Both tensors are contiguous matrices. The keys are f32, f64 or i64, and NaN is the largest.
struct RankedRows {
  TensorInfo keys;
  TensorInfo positions;
  bool descends = false;
  Ranking ranking = Ranking::kStable;

  // Throws unless the tensors are as described.
  void check() const;
  // For each of these rows, writes the positions of its first keys.
  void rank(int64_t begin, int64_t end) const;
};

// Gives the ranking that puts the keys at these positions, if there is one for a whole sort.
std::optional<Ranking> ranking_that_gives(std::vector<int64_t> keys,
                                          const std::vector<int64_t>& positions);

}  // namespace kiln
