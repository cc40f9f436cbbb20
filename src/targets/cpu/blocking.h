// How a product is cut into blocks that fit the caches and keep all threads busy.
#pragma once

#include "ir/target_traits.h"

namespace kiln::cpu {

// The rows that are broadcast between two visits to the epilogue. Strips and vectors divide it.
inline constexpr int64_t kSlab = 48;
// The rows that are computed at a time for packing. Panels divide it.
inline constexpr int64_t kPiece = 64;
inline constexpr int64_t kStrip = 6;
inline constexpr int64_t kDeepest = 768;
inline constexpr int64_t kWidest = 512;
// In floats, each a part of the thread's workspace.
inline constexpr int64_t kPanelRoom = 96 << 10;
inline constexpr int64_t kSumRoom = 256 << 10;

// One operand, on the example input.
struct Side {
  int64_t rows;
  bool is_in_memory;      // as floats, so that no generated code has to fetch it
  bool runs_along_depth;  // or else its rows lie side by side
  bool is_in_panels;      // already, so that it need not be packed
  bool leads_result;      // the result's memory runs along its rows
};

// A side is dealt out in whole units, to at least `count` blocks of at most `most` rows.
struct Cut {
  int64_t unit;
  int64_t count;
  int64_t most;
};

struct Blocking {
  Cut broadcast;
  Cut packed;
  int64_t depth;  // of a block, at most
  int64_t parts;  // of a block's slabs, which threads can take over from each other
  double cycles;  // an estimate, for the busiest thread
};

// `depth_is_fixed` says that no other input can be deeper.
Blocking choose_blocking(const Side& broadcast, const Side& packed, int64_t depth,
                         bool depth_is_fixed, int64_t batch, const TargetTraits& target);

}  // namespace kiln::cpu
