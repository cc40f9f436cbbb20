// A lane decodes a unit: see unit_axes.h. Tensor cores add up steps in any order, so the four lanes
// of a quad simply take four units along the depth, and the other factor is loaded to match. The
// eight quads take different rows. A block's warps share the depth, and add their sums at the end.
//
// The other factor's rows are called *tokens* here.
#include "targets/cuda/products/streamed.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/integers.h"
#include "targets/cuda/products/unit_axes.h"
#include "targets/cuda/products/unrolled_unit.h"
#include "targets/cuda/products/writer.h"

namespace kiln::cuda {
namespace {

using loop::Axes;
using loop::Kernel;

constexpr int kQuads = 8;
constexpr int kLanesOfAQuad = 4;
constexpr int kTokensOfAProduct = 8;
constexpr int kStepsOfALane = 4;  // in one product
constexpr int64_t kMostUnitRows = 8;
constexpr int64_t kMostSumsOfALane = 32;
constexpr int64_t kMostSharedSums = 8192;
// A lane has the sources of so many elements on their way. More would cost warps, for their
// registers.
constexpr int64_t kElementsInFlight = 64;
constexpr int64_t kMostInFlight = 4;
constexpr int kMostStepsFetchedAhead = 16;  // of the tokens

class Streamed : ProductWriter {
 public:
  Streamed(const loop::DecodedAxes& arranged, const TargetTraits& target, int threads)
      : ProductWriter(arranged.kernel),
        weight_rows_(axes_.rows[arranged.factor]),
        tokens_(axes_.rows[1 - arranged.factor]),
        unit_(arranged),
        rows_(unit_.rows),
        steps_(unit_.steps) {
    turns_ = rows_ == 1 ? 2 : 1;
    const int64_t most = kMostSumsOfALane / (2 * rows_ * turns_);
    products_ = static_cast<int>(power_of_two(ceil_div(extent(tokens_)->hint, kTokensOfAProduct), 1,
                                              std::min<int64_t>(most, 4)));
    weights_.emplace(kernel_, before_rounding(kernel_, sum_.arguments[arranged.factor]),
                     unit_.places(kernel_, rows_), "weights");
    inputs_.emplace(kernel_, sum_.arguments[1 - arranged.factor], unit_.places(kernel_, 1),
                    "inputs");
    warps_ = threads != 0 ? threads / 32 : choose_warps(target);
    in_flight_ = static_cast<int>(
        std::clamp<int64_t>(std::min(kElementsInFlight / (int64_t{rows_} * turns_ * steps_),
                                     ceil_div(rounds()->hi, warps_)),
                            1, kMostInFlight));
  }

  bool suits() const {
    return steps_ % kStepsOfALane == 0 && kernel_.row_length()->lo > 0 &&
           sums() * warps_ <= kMostSharedSums;
  }

  loop::Source run() {
    const Expr token_tiles = sym::ceil_div(extent(tokens_), tile_tokens());
    const Expr row_tiles = sym::ceil_div(extent(weight_rows_), tile_rows());
    out_.line("const ", int_, " first_token = (", int_, ")block % (", index(token_tiles), ") * ",
              tile_tokens(), ", row_tile = (", int_, ")block / (", index(token_tiles), ") % (",
              index(row_tiles), "), batch = (", int_, ")block / (", index(token_tiles * row_tiles),
              ");");
    scalars_.locate("batch", digits(axes_.batch, scalar_shape_));
    out_.line("const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;");
    multiply();
    finish();
    loop::Source source = take_source(32 * warps_, blocks());
    source.kind = "stream";
    source.is_brief = true;
    return source;
  }

 private:
  int tile_rows() const { return kQuads * turns_ * rows_; }
  int tile_tokens() const { return kTokensOfAProduct * products_; }
  int64_t sums() const { return int64_t{tile_rows()} * tile_tokens(); }
  // In each, a warp takes a unit along the depth for every lane of a quad.
  Expr rounds() const { return sym::ceil_div(extent(unit_.outer_depth), kLanesOfAQuad); }
  Expr blocks() const {
    return extent(axes_.batch) * sym::ceil_div(extent(tokens_), tile_tokens()) *
           sym::ceil_div(extent(weight_rows_), tile_rows());
  }

  int choose_warps(const TargetTraits& target) const {
    constexpr int64_t kWarpsOfAProcessor = 24;
    const int64_t wanted =
        ceil_div(kWarpsOfAProcessor * target.processors, std::max<int64_t>(blocks()->hint, 1));
    return static_cast<int>(
        power_of_two(std::min({wanted, rounds()->hint, kMostSharedSums / sums()}), 4, 16));
  }

  // Steps are paired as the tokens' elements lie in memory, whose words then serve as they are.
  std::vector<std::array<size_t, 2>> pairs(int rows) const {
    std::vector<size_t> order(steps_);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t step) { return inputs_->position(step); });
    std::vector<std::array<size_t, 2>> all;
    for (size_t first = 0; first < order.size() * rows; first += order.size()) {
      for (size_t k = 0; k < order.size(); k += 2)
        all.push_back({first + order[k], first + order[k + 1]});
    }
    return all;
  }

  std::string locate_depth(const std::string& round) {
    return locate(scalars_, "unit",
                  cat('(', round, ") * ", kLanesOfAQuad, " + threadIdx.x % ", kLanesOfAQuad),
                  digits(unit_.outer_depth, scalar_shape_));
  }

  void each_turn(const std::function<void()>& inside) {
    unrolled("turn", turns_, [&] {
      locate(scalars_, "row", cat("row_tile * ", kQuads * turns_, " + turn * ", kQuads, " + quad"),
             digits(unit_.outer_rows, scalar_shape_));
      inside();
    });
  }

  std::string place() const { return cat("slot * ", turns_, " + turn"); }

  // Units that fill the registers one at a time are decoded a tenth slower after such loads.
  bool loads_in_passing() const { return in_flight_ > 1 && extent(tokens_)->hint <= tile_tokens(); }

  void fetch_weights(const std::string& round) {
    out_.block(cat("if (", round, " < ", index(rounds()), ')'), [&] {
      locate_depth(round);
      each_turn([&] { weights_->load_packs(place(), scalar_shape_, out_, loads_in_passing()); });
    });
  }

  // Loads return in order, so to wait for tokens would be to wait for all weights before them.
  bool fetches_inputs() const { return products_ == 1 && steps_ <= kMostStepsFetchedAhead; }

  void fetch_inputs(const std::string& round) {
    if (!fetches_inputs()) return;
    out_.block(cat("if (", round, " < ", index(rounds()), ')'), [&] {
      locate_depth(round);
      locate(scalars_, "token", "first_token + quad", digits(tokens_, scalar_shape_));
      inputs_->load_packs("slot", scalar_shape_, out_);
    });
  }

  void multiply_round() {
    const std::string is_inside = locate_depth("round");
    const bool is_whole = sym::is_multiple(extent(unit_.outer_depth), kLanesOfAQuad);
    const auto assign = [&](const std::string& array, const std::vector<std::string>& words) {
      for (size_t k = 0; k < words.size(); ++k)
        out_.line(array, k, "] = ", is_whole ? words[k] : cat(is_inside, " ? ", words[k], " : 0"),
                  ';');
    };
    const int words = steps_ / 2;
    out_.line("u32 a[", turns_ * rows_ * words, "];");
    each_turn([&] {
      assign(cat("a[turn * ", rows_ * words, " + "),
             weights_->write_pairs(pairs(rows_), element_, place(), scalar_shape_, out_));
    });
    unrolled("product", products_, [&] {
      locate(scalars_, "token", cat("first_token + ", kTokensOfAProduct, " * product + quad"),
             digits(tokens_, scalar_shape_));
      out_.line("u32 b[", words, "];");
      if (!fetches_inputs()) {
        inputs_->declare_packs(1, out_);
        inputs_->load_packs("0", scalar_shape_, out_);
      }
      assign("b[", inputs_->write_pairs(pairs(1), element_, fetches_inputs() ? "slot" : "0",
                                        scalar_shape_, out_));
      out_.line("multiply_units<", element_name(), ">(sums[product], a, b);");
    });
  }

  void multiply() {
    out_.line("f32 sums[", products_, "][", turns_ * rows_, "][2] = {};");
    weights_->declare_packs(in_flight_ * turns_, out_);
    const bool loads_first = weights_->loads_only_weights();
    if (!loads_first) out_.line("wait_for_earlier_kernels();");
    unrolled("slot", in_flight_, [&] { fetch_weights(cat("warp + slot * ", warps_)); });
    if (loads_first) out_.line("wait_for_earlier_kernels();");
    if (fetches_inputs()) inputs_->declare_packs(in_flight_, out_);
    unrolled("slot", in_flight_, [&] { fetch_inputs(cat("warp + slot * ", warps_)); });
    out_.line("#pragma unroll 1");
    out_.block(cat("for (", int_, " first = warp; first < ", index(rounds()),
                   "; first += ", warps_ * in_flight_, ')'),
               [&] {
                 unrolled("slot", in_flight_, [&] {
                   out_.line("const ", int_, " round = first + slot * ", warps_, ';');
                   out_.block(cat("if (round < ", index(rounds()), ')'), [&] { multiply_round(); });
                 });
                 // To wait for one load is to wait for all, so none starts before all have been
                 // used.
                 if (rounds()->hi <= int64_t{warps_} * in_flight_) return;
                 const std::string next = cat("first + (slot + ", in_flight_, ") * ", warps_);
                 unrolled("slot", in_flight_, [&] { fetch_weights(next), fetch_inputs(next); });
               });
  }

  void finish() {
    out_.line("auto& parts = in_shared_room<f32[", warps_, "][", tile_tokens(), "][",
              tile_rows() + 1, "]>();");
    unrolled("k", products_ * turns_ * rows_ * 2, [&] {
      out_.line("const int product = k / ", 2 * turns_ * rows_, ", own = k / 2 % ", turns_ * rows_,
                ';');
      out_.line("parts[warp][", kTokensOfAProduct,
                " * product + threadIdx.x % 4 * 2 + k % 2][(own / ", rows_, " * ", kQuads,
                " + quad) * ", rows_, " + own % ", rows_, "] = sums[product][own][k % 2];");
    });
    out_.line("__syncthreads();");
    out_.line("const int count = KILN_MIN(", tile_tokens(), ", ", index(extent(tokens_)),
              " - first_token) * ", tile_rows(), ';');
    out_.block(cat("for (int k = threadIdx.x; k < count; k += ", 32 * warps_, ')'), [&] {
      out_.line("f32 total = 0;");
      unrolled("part", warps_, [&] {
        out_.line("total += parts[part][k / ", tile_rows(), "][k % ", tile_rows(), "];");
      });
      locate(scalars_, "token", cat("first_token + k / ", tile_rows()),
             digits(tokens_, scalar_shape_));
      const std::string is_row =
          locate(scalars_, "row", cat("row_tile * ", tile_rows(), " + k % ", tile_rows()),
                 digits(weight_rows_, scalar_shape_));
      Names names(kernel_.body.size());
      names[axes_.sum] = "total";
      scalars_.write(sweeps_.row_goals(), names, {"", is_row});
    });
  }

  Axes weight_rows_;
  Axes tokens_;
  UnitAxes unit_;
  int rows_;          // of a unit
  int steps_;         // of a unit
  int turns_ = 0;     // units along the rows that a lane takes, since a product needs two rows
  int products_ = 0;  // for the tokens of a tile
  int warps_ = 0;
  int in_flight_ = 0;  // rounds whose sources have been asked for
  std::optional<UnrolledUnit> weights_;
  std::optional<UnrolledUnit> inputs_;
};

}  // namespace

std::optional<loop::Source> write_streamed_product(const Kernel& kernel, const TargetTraits& target,
                                                   int threads) {
  if (!kernel.is_product()) return std::nullopt;
  const loop::Sweeps sweeps(kernel);
  const int sum = loop::ProductAxes(kernel, sweeps).sum;
  const int factor = loop::decoded_factor(kernel);
  if (factor == loop::kNone || !is_half(element_type(kernel, sum))) return std::nullopt;
  const int source = source_load(kernel, sweeps, kernel.body[sum].arguments[factor]);
  for (int64_t lanes = kChunkBytes / bytes_of(kernel.body[source].dtype); lanes > 0; lanes /= 2) {
    const auto arranged = arrange_decoded(kernel, {.lanes = lanes,
                                                   .usual_vectors = 1,
                                                   .most_vectors = 1,
                                                   .most_rows = kMostUnitRows,
                                                   .least_steps = kStepsOfALane});
    if (!arranged) continue;
    Streamed product(*arranged, target, threads);
    if (product.suits()) return product.run();
  }
  return std::nullopt;
}

}  // namespace kiln::cuda
