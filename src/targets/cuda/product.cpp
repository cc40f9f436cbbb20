// The loop over the depth is in prelude/tiles.cu. A kernel says how to fetch each factor, and what
// to do with the sums. A tile's columns run along the result's memory. Rows and columns past the
// end repeat the last, and depth past the end is zero.
#include "targets/cuda/product.h"

#include <algorithm>
#include <ranges>

#include "base/integers.h"
#include "loop/product_axes.h"
#include "targets/cuda/statements.h"

namespace kiln::cuda {
namespace {

using loop::Axes;
using loop::Code;
using loop::Instruction;
using loop::Kernel;
using loop::kNone;

constexpr int kChunkBytes = 16;
constexpr int kChunksInAStep = 4;
constexpr int kSharedBytes = 48 << 10;
constexpr int kMostStages = 4;
// With more, fewer blocks would fit a multiprocessor and fill each other's waits.
constexpr int kStagesInABurst = 2;
constexpr int kColumnsOfAThread = 8;
constexpr int kColumnsOfAWarp = 32;
constexpr int kLinesOfAThread = 4;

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

// The narrowest type that holds a factor exactly.
DType narrowest_type(const Kernel& kernel, int id) {
  const Instruction& own = kernel.body[id];
  if (own.code != Code::kApply) return DType::kF32;
  const DType from = kernel.body[own.arguments[0]].dtype;
  return own.op == ir::Op::kCast && is_half(from) ? from : DType::kF32;
}

class Product {
 public:
  Product(const Kernel& kernel, const TargetTraits& target)
      : kernel_(kernel),
        sweeps_(kernel),
        axes_(kernel, sweeps_),
        sum_(kernel.body[axes_.sum]),
        across_(std::ranges::count(axes_.rows[0], kernel.parallel_count() - 1) != 0 ? 0 : 1),
        element_(element_type()),
        in_chunk_(kChunkBytes / bytes_of(element_)),
        steps_(sym::ceil_div(kernel.row_length(), int64_t{in_chunk_} * kChunksInAStep)),
        tile_(choose_tile(extent(axes_.batch)->hint, extent(rows())->hint, extent(columns())->hint,
                          steps_->hint, most_turns(), target)),
        out_(kernel),
        scalar_shape_(shape_along({}, 1)),
        scalars_(kernel, sweeps_, scalar_shape_, out_),
        int_(scalars_.integer_type()) {}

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
    loop::Source source = out_.take_body();
    source.kind = "product";
    source.width = tile_.threads();
    source.work = extent(axes_.batch) * down * across;
    source.limits_registers = tile_.turns == kTiles[0].turns;
    source.needs_products = source.waits = true;
    return source;
  }

 private:
  const Axes& rows() const { return axes_.rows[1 - across_]; }
  const Axes& columns() const { return axes_.rows[across_]; }
  Expr extent(const Axes& axes) const { return loop::extent_of(kernel_, axes); }
  std::string index(Expr e) { return scalars_.index(e); }

  DType element_type() const {
    const DType left = narrowest_type(kernel_, sum_.arguments[0]);
    return left == narrowest_type(kernel_, sum_.arguments[1]) ? left : DType::kF32;
  }

  // A shallow product is mostly what follows it, and if that is long it needs the registers.
  int most_turns() const {
    constexpr int64_t kMostShallowSteps = 2;
    constexpr int kMostLightWork = 24;
    const auto varies_along = [&](int id, const Axes& axes) {
      return std::ranges::any_of(axes, [&](int axis) { return sweeps_.depends_on(id, axis); });
    };
    int work = 0;
    for (const int id : sweeps_.needed(sweeps_.row_goals(), [](int) { return false; })) {
      const Instruction& own = kernel_.body[id];
      if (own.code == Code::kApply && varies_along(id, rows()) && varies_along(id, columns()))
        work += traits(own.op).cost;
    }
    const bool is_heavy = work > kMostLightWork || element_ == DType::kF32;
    return (steps_->hi <= kMostShallowSteps && is_heavy ? kTiles.back() : kTiles.front()).turns;
  }

  std::string_view element_name() const {
    if (element_ == DType::kF32) return sum_.allows_tf32 ? "kTf32" : "kF32";
    return element_ == DType::kF16 ? "kF16" : "kBf16";
  }

  std::vector<Digit> digits(const Axes& axes, const LaunchShape& shape) const {
    std::vector<Digit> all;
    for (const int axis : axes | std::views::reverse)
      all.push_back({axis, units(kernel_, shape, axis)});
    return all;
  }

  // With as many lanes along the last of `axes`, up to `most`, as divide it.
  LaunchShape shape_along(const Axes& axes, int most) const {
    LaunchShape shape{.row_is_fastest = true};
    if (!axes.empty()) {
      shape.axis = axes.back();
      shape.lanes = most;
      while (!sym::is_multiple(kernel_.axes[shape.axis].extent, shape.lanes)) shape.lanes /= 2;
    }
    // These only decide how wide indices are.
    shape.row_digits = {
        {kNone, sym::max(extent(axes_.batch), sym::max(extent(rows()), extent(columns())))}};
    shape.element_digits = {{kNone, kernel_.row_length()}};
    return shape;
  }

  void unrolled(std::string_view variable, int count, const std::function<void()>& inside) {
    out_.line("#pragma unroll");
    out_.block(cat("for (int ", variable, " = 0; ", variable, " < ", count, "; ++", variable, ')'),
               inside);
  }

  // Defines the axes at `wanted`, or at their end, and returns the test of which it is.
  std::string locate(Statements& statements, const std::string& name, const std::string& wanted,
                     const std::vector<Digit>& own) {
    out_.line("const ", int_, " wanted_", name, " = ", wanted, ", ", name, " = KILN_MIN(wanted_",
              name, ", ", index(count(*kernel_.context, own) - 1), ");");
    statements.locate(name, own);
    return cat("wanted_", name, " == ", name);
  }

  // Straight from memory, if whole chunks of the factor lie there.
  bool copy_chunk(int factor) {
    const LaunchShape shape = shape_along(axes_.depth, in_chunk_);
    Statements chunks(kernel_, sweeps_, shape, out_);
    const Instruction& value = kernel_.body[factor];
    const bool widens = value.code == Code::kApply && value.op == ir::Op::kCast;
    const int id = widens ? value.arguments[0] : factor;
    const Instruction& load = kernel_.body[id];
    if (shape.lanes != in_chunk_ || load.dtype != element_ || !chunks.is_packed_load(id))
      return false;
    const std::string is_inside = locate(chunks, "unit", "chunk", digits(axes_.depth, shape));
    Names names(kernel_.body.size());
    chunks.write(loop::dependencies(load), names, {});
    out_.line("copy_chunk(to, &", chunks.element(id, names), ", ", is_inside,
              load.mask != kNone ? " && " + names[load.mask] : "", ");");
    return true;
  }

  void compute_chunk(int factor) {
    const std::string type = cat("Pack<", loop::memory_type(element_), ", ", in_chunk_, '>');
    out_.line(type, " made;");
    const LaunchShape shape = shape_along(axes_.depth, in_chunk_);
    Statements lanes(kernel_, sweeps_, shape, out_);
    const int count = in_chunk_ / shape.lanes;
    unrolled("k", count, [&] {
      const std::string is_inside =
          locate(lanes, "unit", cat("chunk * ", count, " + k"), digits(axes_.depth, shape));
      Names names(kernel_.body.size());
      lanes.hoist({factor}, names, [](int) { return false; });
      unrolled("l", shape.lanes, [&] {
        out_.line("made.lane[k * ", shape.lanes, " + l] = ", is_inside, " ? ",
                  loop::to_memory(element_, names[factor]), " : 0;");
      });
    });
    out_.line("*(", type, "*)to = made;");
  }

  // Whether the factor reads neighbours in memory along the last of `axes`.
  bool runs_along(int factor, const Axes& axes) const {
    if (axes.empty()) return false;
    const loop::Lanes lanes(kernel_, axes.back(), 2);
    return std::ranges::any_of(sweeps_.needed({factor}, [](int) { return false; }), [&](int id) {
      return kernel_.body[id].code == Code::kLoad && lanes.is_contiguous(id);
    });
  }

  std::string place_of(bool is_across, const std::string& line) const {
    return cat("stage[chunk_at(",
               is_across ? cat(tile_.rows, " + line_of_column(", line, ')') : line, ", piece)]");
  }

  // Shares out `count` slots among the threads.
  void each_slot(int count, const std::function<void()>& inside) {
    unrolled("turn", std::max(count / tile_.threads(), 1), [&] {
      if (count < tile_.threads()) out_.line("if (threadIdx.x >= ", count, ") continue;");
      out_.line("const u32 slot = threadIdx.x + turn * ", tile_.threads(), ';');
      inside();
    });
  }

  // Neighbouring threads take neighbouring lines, a few each, and turn them in their registers.
  void fetch_transposed(bool is_across, int factor, const Axes& axes, int lines) {
    int most = 1;
    while (most < kLinesOfAThread && 2 * most * tile_.threads() <= lines * kChunksInAStep)
      most *= 2;
    const LaunchShape shape = shape_along(axes, most);
    Statements lanes(kernel_, sweeps_, shape, out_);
    const int units = lines / shape.lanes;
    const std::string type = cat("Pack<", loop::memory_type(element_), ", ", in_chunk_, '>');
    each_slot(units * kChunksInAStep, [&] {
      out_.line("const int own = slot % ", units, ", piece = slot / ", units, ';');
      locate(lanes, "line",
             cat(is_across ? "first_column / " : "first_row / ", shape.lanes, " + own"),
             digits(axes, shape));
      out_.line(type, " made[", shape.lanes, "];");
      unrolled("k", in_chunk_, [&] {
        const std::string is_inside =
            locate(lanes, "unit", cat("(4 * step + piece) * ", in_chunk_, " + k"),
                   digits(axes_.depth, scalar_shape_));
        Names names(kernel_.body.size());
        lanes.hoist({factor}, names, [](int) { return false; });
        unrolled("l", shape.lanes, [&] {
          out_.line("made[l].lane[k] = ", is_inside, " ? ",
                    loop::to_memory(element_, names[factor]), " : 0;");
        });
      });
      unrolled("l", shape.lanes, [&] {
        out_.line("*(", type, "*)&", place_of(is_across, cat("own * ", shape.lanes, " + l")),
                  " = made[l];");
      });
    });
  }

  // Returns whether it only copies.
  bool fetch(bool is_across) {
    const int factor = sum_.arguments[is_across ? across_ : 1 - across_];
    const Axes& axes = is_across ? columns() : rows();
    const int lines = is_across ? tile_.columns : tile_.rows;
    if (runs_along(factor, axes) && !runs_along(factor, axes_.depth)) {
      fetch_transposed(is_across, factor, axes, lines);
      return false;
    }
    bool copies = false;
    each_slot(lines * kChunksInAStep, [&] {
      out_.line("const int own = slot / 4, piece = threadIdx.x % 4;");
      out_.line("const ", int_, " chunk = 4 * step + piece;");
      out_.line("Chunk* const to = &", place_of(is_across, "own"), ';');
      locate(scalars_, "line", is_across ? "first_column + own" : "first_row + own",
             digits(axes, scalar_shape_));
      copies = copy_chunk(factor);
      if (!copies) compute_chunk(factor);
    });
    return copies;
  }

  void multiply() {
    out_.line("f32 sums[", tile_.turns, "][8] = {};");
    out_.line("wait_for_earlier_kernels();");
    bool copies = true;
    out_.block(cat("const auto fetch = [&](", int_, " step, Chunk* stage)"), [&] {
      for (const bool is_across : {false, true}) copies &= fetch(is_across);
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

  void finish_columns(Statements& lanes, const std::string& is_column, Names& names) {
    const std::vector<int>& goals = sweeps_.row_goals();
    const auto changes_by_row = [&](int id) {
      return rows().empty() ||
             std::ranges::any_of(rows(), [&](int axis) { return sweeps_.depends_on(id, axis); });
    };
    const auto each_row = [&](const std::vector<int>& wanted) {
      unrolled("turn", tile_.turns, [&] {
        const std::string is_row =
            locate(lanes, "row", "own_row + 8 * turn", digits(rows(), scalar_shape_));
        Names inner = names;
        lanes.write(wanted, inner, {is_column, is_row});
      });
    };
    lanes.hoist(goals, names, changes_by_row);
    // A load could not overtake the stores of the rows before it.
    std::vector<int> loads = sweeps_.needed(goals, [&](int id) { return !names[id].empty(); });
    std::erase_if(loads, [&](int id) {
      return !lanes.is_packed_load(id) || !loop::dependencies(kernel_.body[id]).empty();
    });
    for (const int id : loads) lanes.keep(id, tile_.turns);
    if (!loads.empty()) each_row(loads);
    for (const int id : loads) names[id] = lanes.kept_value(id);
    each_row(goals);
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
      finish_columns(lanes,
                     locate(lanes, "column", cat("own_column / ", shape.lanes, " + part"),
                            digits(columns(), shape)),
                     names);
    });
  }

  const Kernel& kernel_;
  loop::Sweeps sweeps_;
  loop::ProductAxes axes_;
  const Instruction& sum_;
  int across_;  // the factor whose rows are a tile's columns
  DType element_;
  int in_chunk_;
  Expr steps_;
  Tile tile_;
  loop::SourceWriter out_;
  LaunchShape scalar_shape_;
  Statements scalars_;
  std::string_view int_;
};

}  // namespace

loop::Source write_product(const Kernel& kernel, const TargetTraits& target) {
  return Product(kernel, target).run();
}

}  // namespace kiln::cuda
