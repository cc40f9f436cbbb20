// The loop over the depth is in prelude/tiles.cu. A kernel says how to fetch each factor, and what
// to do with the sums.
#include "targets/cuda/products/tiled.h"

#include <algorithm>

#include "base/integers.h"
#include "targets/cuda/products/writer.h"

namespace kiln::cuda {
namespace {

constexpr int kChunksInAStep = 4;
constexpr int kSharedBytes = 48 << 10;
constexpr int kMostStages = 4;
// With more, fewer blocks would fit a multiprocessor and fill each other's waits.
constexpr int kStagesInABurst = 2;
constexpr int kColumnsOfAWarp = 32;

struct Tile {
  int rows;
  int columns;
  int turns;  // rows of a thread

  int threads() const { return rows * columns / (turns * kColumnsOfAThread); }
  int chunks() const { return (rows + columns) * kChunksInAStep; }
};

// By falling turns.
constexpr std::array<Tile, 7> kTiles{{{128, 128, 8},
                                      {128, 64, 8},
                                      {64, 64, 4},
                                      {128, 32, 4},
                                      {32, 64, 2},
                                      {64, 32, 2},
                                      {16, 128, 2}}};

// By the cycles that the busiest multiprocessor takes. A step is bound by reading the L2 cache.
Tile choose_tile(int64_t batch, int64_t rows, int64_t columns, int64_t steps, int most_turns,
                 const TargetTraits& target) {
  constexpr int64_t kBytesInACycle = 32;
  constexpr int64_t kResultsInACycle = 8;
  // Few of the largest tiles fit a multiprocessor, so little else runs while one stores its
  // results.
  constexpr int64_t kFewestStepsOfLargest = 32;
  auto tiles = std::span(kTiles).subspan(steps > kFewestStepsOfLargest ? 0 : 1);
  while (tiles[0].turns > most_turns) tiles = tiles.subspan(1);
  return std::ranges::min(tiles, {}, [&](const Tile& tile) {
    const int64_t count = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns);
    return ceil_div(count, target.processors) *
           (steps * tile.chunks() * kChunkBytes / kBytesInACycle +
            int64_t{tile.rows} * tile.columns / kResultsInACycle);
  });
}

class Tiled : ProductWriter {
 public:
  Tiled(const loop::Kernel& kernel, const TargetTraits& target)
      : ProductWriter(kernel),
        steps_(sym::ceil_div(kernel.row_length(), int64_t{in_chunk_} * kChunksInAStep)),
        tile_(choose_tile(extent(axes_.batch)->hint, extent(rows())->hint, extent(columns())->hint,
                          steps_->hint, most_turns(), target)) {}

  loop::Source run() {
    const Expr across = sym::ceil_div(extent(columns()), tile_.columns);
    const Expr down = sym::ceil_div(extent(rows()), tile_.rows);
    out_.line("const ", int_, " first_column = (", int_, ")block % (", index(across), ") * ",
              tile_.columns, ", first_row = (", int_, ")block / (", index(across), ") % (",
              index(down), ") * ", tile_.rows, ", batch = (", int_, ")block / (",
              index(across * down), ");");
    scalars_.locate("batch", digits(axes_.batch, scalar_shape_));
    multiply();
    finish_sums();
    loop::Source source = take_source(tile_.threads(), extent(axes_.batch) * down * across);
    source.limits_registers = tile_.turns == kTiles[0].turns;
    return source;
  }

 private:
  // A shallow product is mostly what follows it, and if that is long it needs the registers.
  int most_turns() const {
    constexpr int64_t kMostShallowSteps = 2;
    constexpr int kMostLightWork = 24;
    const bool is_heavy = finishing_work() > kMostLightWork || element_ == DType::kF32;
    return (steps_->hi <= kMostShallowSteps && is_heavy ? kTiles.back() : kTiles.front()).turns;
  }

  std::string place_of(bool is_across, const std::string& line) const {
    return cat("stage[chunk_at(",
               is_across ? cat(tile_.rows, " + line_of_column(", line, ')') : line, ", piece)]");
  }

  void multiply() {
    out_.line("f32 sums[", tile_.turns, "][8] = {};");
    out_.line("wait_for_earlier_kernels();");
    bool copies = true;
    out_.block(cat("const auto fetch = [&](", int_, " step, Chunk* stage)"), [&] {
      const Filling filling{tile_.threads(), kChunksInAStep, "threadIdx.x",
                            std::bind_front(&Tiled::place_of, this)};
      copies &= fetch(false, tile_.rows, filling);
      copies &= fetch(true, tile_.columns, filling);
    });
    out_.line(';');
    // A convolution's addresses, or a large tile's sums, leave too few registers for a burst.
    const bool bursts = !copies && axes_.depth.size() == 1 && tile_.turns < kTiles[0].turns;
    const int most = bursts ? kStagesInABurst
                            : std::min(kMostStages, kSharedBytes / (tile_.chunks() * kChunkBytes));
    const int64_t used = std::clamp<int64_t>(steps_->hi, 1, most);
    out_.line("__shared__ Chunk stages[", used * tile_.chunks(), "];");
    out_.line(bursts ? "multiply_tile_in_bursts<" : "multiply_tile<", element_name(), ", ",
              tile_.rows, ", ", tile_.columns, ", ", bursts ? used : most, ">(sums, stages, (",
              int_, ")(", index(steps_), "), fetch);");
  }

  void finish_sums() {
    const LaunchShape shape = shape_along(columns(), kColumnsOfAThread);
    Statements lanes(kernel_, sweeps_, shape, out_);
    const int warps_across = tile_.columns / kColumnsOfAWarp;
    out_.line("const ", int_, " own_row = first_row + threadIdx.x / ", 32 * warps_across, " * ",
              8 * tile_.turns, " + threadIdx.x % 32 / 4;");
    out_.line("const ", int_, " own_column = first_column + threadIdx.x / 32 % ", warps_across,
              " * 32 + threadIdx.x % 4 * 8;");
    unrolled("part", kColumnsOfAThread / shape.lanes, [&] {
      Names names(kernel_.body.size());
      names[axes_.sum] = cat("sums[turn][part * ", shape.lanes, shape.lanes > 1 ? " + l]" : "]");
      const std::string is_column = locate(
          lanes, "column", cat("own_column / ", shape.lanes, " + part"), digits(columns(), shape));
      hoist_columns(lanes, names);
      finish_rows(lanes, is_column, names, {tile_.turns, "own_row + 8 * turn"});
    });
  }

  Expr steps_;
  Tile tile_;
};

}  // namespace

loop::Source write_tiled_product(const loop::Kernel& kernel, const TargetTraits& target) {
  return Tiled(kernel, target).run();
}

}  // namespace kiln::cuda
