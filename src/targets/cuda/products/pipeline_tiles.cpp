#include "targets/cuda/products/pipeline_tiles.h"

#include <algorithm>
#include <vector>

#include "base/integers.h"
#include "targets/cuda/products/warpgroup_source.h"

namespace kiln::cuda {
namespace {

// For the barriers, the addends and alignment.
constexpr int kSpareBytes = 3 << 10;
constexpr int kFewestStages = 3;
// With so many of the smallest, the next kernel's block can start beside this one's.
constexpr int kMostStages = 8;

// A deeper product has more use for another stage than for a second tile's sums.
// That comes sooner where the finishers move much, and so hold up the stages' copies.
constexpr int64_t kDeepestBoundByFinishing = 1024;
constexpr int64_t kDeepestWithMoreTraffic = 512;
constexpr int kWidestPlain = 128;

// These were fitted to an H100. They are microseconds, mostly for a tile of 128 by 128.
constexpr double kUsualSums = 128 * 128;
constexpr double kStart = 2.2;
constexpr double kStep = 0.35;
constexpr double kShortestStep = 0.16;
constexpr double kHandOver = 0.25;
constexpr double kInstruction = 0.1;
constexpr double kPlainFinish = 0.45;
constexpr double kFinishersStart = 0.4;
constexpr double kFinishersLoads = 0.6;
constexpr double kBytesOfAProcessor = 21e3;
// These are factors on those times.
constexpr double kWithThreads = 1.3;
constexpr double kWideAlone = 1.04;
constexpr double kNarrow = 1.06;
constexpr double kWithFewRegisters = 1.15;
// Multiplying and finishing share a multiprocessor, and so overlap only in part.
constexpr double kNotOverlapped = 0.7;

double microseconds(const PipelineJob& job, const PipelineTile& tile, int processors) {
  const auto steps = static_cast<double>(ceil_div(job.depth, kDepthOfAPipelineStep));
  const int64_t blocks = job.batch * ceil_div(job.columns, tile.columns) *
                         round_up(ceil_div(job.rows, tile.rows), tile.cluster);
  if (job.sums_columns)
    processors = static_cast<int>(
        std::max<int64_t>(processors - processors % ceil_div(job.columns, tile.columns), 1));
  const double busy = static_cast<double>(std::min<int64_t>(blocks, processors)) / processors;
  const double size = tile.rows * tile.columns / kUsualSums;
  const double fetched = busy * (tile.rows + tile.columns) / (2 * kWidestPlain);
  const bool is_wide = tile.columns > kWidestPlain;
  const bool loads = job.bytes > 2;
  const double step = std::max(kStep * std::max(size, fetched), kShortestStep) *
                      (job.uses_threads ? kWithThreads : 1) *
                      (is_wide ? (tile.cluster == 1 ? kWideAlone : 1)
                       : loads ? 1
                               : kNarrow);
  const double multiplying = steps * step + kHandOver * size;
  const double arithmetic =
      size * job.work * kInstruction * (is_wide && loads ? kWithFewRegisters : 1);
  const double waits =
      kFinishersStart + (loads ? kFinishersLoads : 0) + (tile.waiting == 1 ? kHandOver * size : 0);
  const double finishing = std::max(waits + size * kPlainFinish + arithmetic,
                                    size * kUsualSums * job.bytes * busy / kBytesOfAProcessor);
  const double both =
      std::max(multiplying, finishing) + kNotOverlapped * std::min(multiplying, arithmetic);
  return kStart + multiplying + static_cast<double>(ceil_div(blocks, processors) - 1) * both +
         finishing;
}

}  // namespace

int summed_columns(const PipelineJob& job) {
  const int64_t tiles = ceil_div(job.columns, kWidestPlain);
  return static_cast<int>(round_up(ceil_div(job.columns, tiles), job.column_unit));
}

int64_t summing_parts(const PipelineJob& job, const TargetTraits& target) {
  return std::min(target.processors / ceil_div(job.columns, summed_columns(job)),
                  ceil_div(job.rows, kRowsOfAGroup));
}

PipelineTile choose_pipeline_tile(const PipelineJob& job, const TargetTraits& target) {
  std::vector<PipelineTile> tiles;
  for (const int rows : {128, 64}) {
    // Each tile costs those who add up its columns about as much as 64 rows do.
    if (job.sums_columns && rows == 64 && job.rows >= int64_t{128} * summing_parts(job, target))
      break;
    const int widest = rows == 64 || !job.spares_registers ? kWidestPlain : 2 * kWidestPlain;
    for (int columns = widest; columns > 0; columns -= job.column_unit) {
      if (job.sums_columns && columns != summed_columns(job)) continue;
      if (job.is_grouped && power_of_two(columns, TensorMap::kLineElements) != columns) continue;
      const int stage = (rows + columns) * kLineBytes;
      const int sums = rows * (columns + 8) * job.staged_bytes;
      const bool has_room = kSpareBytes + 2 * sums + (kFewestStages + 1) * stage <= kSharedBytes;
      const int64_t deepest = job.bytes > 2 && rows == 128 && !job.uses_threads
                                  ? kDeepestWithMoreTraffic
                                  : kDeepestBoundByFinishing;
      const int waiting = has_room && job.depth <= deepest ? 2 : 1;
      const int rest = kSpareBytes + waiting * sums;
      const int stages = std::min((kSharedBytes - rest) / stage, kMostStages);
      // Narrower tiles gain nothing from a cluster.
      const bool may_pair = columns > kWidestPlain && !job.is_grouped && job.rows > rows &&
                            target.processors % 2 == 0;
      for (int cluster = 1; cluster <= (may_pair ? 2 : 1) && stages >= kFewestStages; ++cluster) {
        PipelineTile& tile =
            tiles.emplace_back(rows, columns, cluster, stages, waiting, stages * stage + rest);
        tile.microseconds = microseconds(job, tile, target.processors);
      }
    }
  }
  return std::ranges::min(tiles, {}, &PipelineTile::microseconds);
}

}  // namespace kiln::cuda
