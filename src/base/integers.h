#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace kiln {

// Both are for positive divisors.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// The least that is as large, within bounds that are powers of two themselves.
constexpr int64_t power_of_two(int64_t at_least, int64_t lo = 1, int64_t hi = int64_t{1} << 62) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::clamp(at_least, lo, hi))));
}

}  // namespace kiln
