#pragma once

#include <cstdint>

namespace kiln {

// Folds `value` into a running hash, for in-memory tables.
inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
  return hash ^ (hash >> 29);
}

}  // namespace kiln
