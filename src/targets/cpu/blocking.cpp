#include "targets/cpu/blocking.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/integers.h"

namespace kiln::cpu {
namespace {

// Cycles for an element, roughly.
constexpr double kFetch = 0.3;
constexpr double kCopy = 0.3;
constexpr double kTranspose = 0.5;
constexpr double kFromAfar = 0.7;  // for an operand that no cache holds, unless it is prefetched
constexpr double kReread = 0.1;
constexpr double kCyclesPerItem = 300;
constexpr int64_t kCachedFloats = 256 << 10;
constexpr int64_t kMostParts = 64;

int64_t largest_block(int64_t rows, const Cut& cut) {
  return std::min(ceil_div(ceil_div(rows, cut.unit), cut.count) * cut.unit, rows);
}

double cycles_of_item(const Side& broadcast, const Side& packed, int64_t depth,
                      const Blocking& blocking, int64_t lanes) {
  const int64_t rows = largest_block(broadcast.rows, blocking.broadcast);
  const int64_t columns = largest_block(packed.rows, blocking.packed);
  // A lone vector is bound by its loads.
  const double vectors =
      static_cast<double>(ceil_div(columns, lanes)) + (ceil_div(columns, lanes) % 2 != 0 ? 0.4 : 0);
  const double multiplying = static_cast<double>(round_up(rows, kStrip / 2)) * vectors / 2;
  const double per_row =
      kReread + (broadcast.is_in_memory ? 0 : kFetch) + (broadcast.runs_along_depth ? 0 : kCopy);
  const double packing = (packed.is_in_memory ? 0 : kFetch) +
                         (packed.runs_along_depth ? kTranspose : kCopy) +
                         (packed.rows * depth > kCachedFloats ? kFromAfar : 0);
  const double per_column = packed.is_in_panels ? kCopy : packing;
  const double per_step =
      multiplying + static_cast<double>(rows) * per_row + static_cast<double>(columns) * per_column;
  return kCyclesPerItem + per_step * static_cast<double>(depth) +
         (broadcast.leads_result ? static_cast<double>(rows * columns) * (kTranspose + kCopy) : 0);
}

}  // namespace

Blocking choose_blocking(const Side& broadcast, const Side& packed, int64_t depth,
                         bool depth_is_fixed, int64_t batch, const TargetTraits& target) {
  const int64_t lanes = target.vector_bytes / 4;
  const int64_t panel = target.panel_width;
  const int64_t deepest =
      depth_is_fixed ? round_up(ceil_div(depth, ceil_div(depth, kDeepest)), 16) : kDeepest;
  const int64_t widest = std::min(kPanelRoom / deepest / panel * panel, kWidest);
  // Generated loops along the rows want whole vectors.
  const bool has_vectors =
      broadcast.leads_result || (!broadcast.is_in_memory && !broadcast.runs_along_depth);
  const int64_t unit = has_vectors ? std::lcm(kStrip, lanes) : kStrip;
  // Unless the sums are done in one go, a whole block of them must be kept.
  const bool is_shallow = depth_is_fixed && depth <= kDeepest;
  const int64_t tallest = is_shallow ? int64_t{1} << 30 : kSumRoom / widest / kSlab * kSlab;

  Blocking best{.cycles = std::numeric_limits<double>::infinity()};
  const int64_t fewest_rows = ceil_div(broadcast.rows, tallest);
  const int64_t fewest_columns = ceil_div(packed.rows, widest);
  for (int64_t across = fewest_columns; across < fewest_columns + target.processors; ++across) {
    for (int64_t down = fewest_rows; down < fewest_rows + target.processors; ++down) {
      Blocking blocking{{unit, down, tallest}, {panel, across, widest}, deepest};
      blocking.cycles = static_cast<double>(ceil_div(batch * down * across, target.processors)) *
                        cycles_of_item(broadcast, packed, depth, blocking, lanes);
      if (blocking.cycles < best.cycles) best = blocking;
    }
  }
  // Parts share the packed panels, so those must hold the whole depth.
  const int64_t slabs = ceil_div(largest_block(broadcast.rows, best.broadcast), kSlab);
  best.parts = is_shallow && target.processors > 1 ? std::min(slabs, kMostParts) : 1;
  return best;
}

}  // namespace kiln::cpu
