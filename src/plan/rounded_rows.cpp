#include "plan/rounded_rows.h"

#include <algorithm>
#include <map>

#include "runtime/segment_uses.h"

namespace kiln::plan {
namespace {

// Of builtin::kProduct's arguments.
constexpr size_t kLeft = 0;
constexpr size_t kAddend = 2;

// Libraries work in tiles of these heights, so the extra rows cost next to nothing.
constexpr int64_t kShortTile = 16;
constexpr int64_t kTallTile = 128;
constexpr int64_t kMostRowsInShortTiles = 256;

Expr rounded(Expr rows) {
  const auto in_tiles = [&](int64_t tile) { return sym::ceil_div(rows, tile) * tile; };
  return sym::min(in_tiles(kTallTile),
                  in_tiles(kShortTile) + rows / (kMostRowsInShortTiles + 1) * kTallTile);
}

bool varies(const Program& program, const Step& step) {
  return !sizes_baked_by(program, step).empty();
}

bool is_constant(const Exprs& exprs) {
  return std::ranges::all_of(exprs, [](Expr e) { return e.constant().has_value(); });
}

Layout window_of(const Buffer& buffer, const Argument& argument) {
  if (argument.layout) return *argument.layout;
  return {buffer.sizes, buffer.strides, buffer.sizes.at(0).context().constant(0)};
}

Expr end_of(const Layout& window) {
  return window.offset + span_of(window.offset.context(), window.sizes, window.strides);
}

bool has_rows_of_result(size_t position, const Layout& window) {
  return (position == kLeft || position == kAddend) && window.sizes.size() == 2;
}

// Whether only the number of rows varies, and more would follow them in memory.
bool can_grow(const Buffer& buffer, const Layout& window) {
  return buffer.storage == Buffer::Storage::kScratch && window.sizes.size() == 2 &&
         is_constant({window.sizes[1], window.strides[0], window.offset}) &&
         window.strides[1].is(1) && window.strides[0]->value >= window.sizes[1]->value;
}

bool can_round(const Program& program, const Step& step) {
  const Call& call = std::get<Call>(step.action);
  if (call.name != builtin::kProduct) return false;
  const Buffer& result = program.buffers[step.results.at(0)];
  if (!can_grow(result, window_of(result, {})) || result.sizes[0].constant()) return false;
  Step rest = step;
  rest.results.clear();
  std::vector<Argument>& others = std::get<Call>(rest.action).arguments;
  for (size_t k = 0; k < others.size(); ++k) {
    if (others[k].kind != Argument::Kind::kTensor) continue;
    const Buffer& buffer = program.buffers[step.operands[others[k].number]];
    const Layout window = window_of(buffer, others[k]);
    if (!has_rows_of_result(k, window)) continue;
    if (!can_grow(buffer, window)) return false;
    others[k] = {};
  }
  return sizes_baked_by(program, rest).empty();
}

// Works on copies, since a late step may turn out not to fit.
class Rounding {
 public:
  Rounding(Program& program, std::span<const Step> steps) : program_(program), steps_(steps) {}

  bool add(Step& step) {
    const int result = step.results[0];
    const Expr rows = program_.buffers[result].sizes[0];
    Call& call = calls_.emplace_back(&step, std::get<Call>(step.action)).second;
    for (size_t k = 0; k < call.arguments.size(); ++k) {
      Argument& argument = call.arguments[k];
      if (argument.kind != Argument::Kind::kTensor) continue;
      const int id = step.operands[argument.number];
      argument.layout = window_of(program_.buffers[id], argument);
      Layout& window = *argument.layout;
      if (!has_rows_of_result(k, window)) continue;
      window.sizes[0] = rounded(rows);
      if (!lengthen(id, end_of(window))) return false;
    }
    copy_of(result).sizes[0] = rounded(rows);
    return true;
  }

  void apply() {
    for (auto& [step, call] : calls_) step->action = std::move(call);
    for (auto& [id, grown] : grown_) program_.buffers[id] = std::move(grown);
  }

 private:
  Buffer& copy_of(int id) { return grown_.try_emplace(id, program_.buffers[id]).first->second; }

  // A library writes a result in its buffer's shape, and an unchanged call may read in it.
  bool must_keep_shape(int id) const {
    return std::ranges::any_of(steps_, [&](const Step& step) {
      const bool reads =
          std::holds_alternative<Call>(step.action) && std::ranges::count(step.operands, id) != 0;
      return std::ranges::count(step.results, id) != 0 || (reads && !varies(program_, step));
    });
  }

  // Kernels have their strides built in, so all that a scratch buffer's type tells is its length.
  bool lengthen(int id, Expr end) {
    Buffer& buffer = copy_of(id);
    const Expr length = end_of(window_of(buffer, {}));
    if (sym::is_nonnegative(length - end)) return true;
    if (must_keep_shape(id)) return false;
    buffer.sizes = {sym::max(length, end)};
    buffer.strides = contiguous_strides(buffer.sizes);
    return true;
  }

  Program& program_;
  std::span<const Step> steps_;
  std::vector<std::pair<Step*, Call>> calls_;
  std::map<int, Buffer> grown_;
};

}  // namespace

bool needs_exact_sizes(const Program& program, const Step& step) {
  return varies(program, step) && !can_round(program, step);
}

void round_rows(Program& program, const Segment& segment) {
  const auto steps = std::span(program.steps).subspan(segment.begin, segment.end - segment.begin);
  const auto is_exact = [&](const Step& step) { return needs_exact_sizes(program, step); };
  if (std::ranges::any_of(steps, is_exact)) return;
  Rounding rounding(program, steps);
  for (Step& step : steps) {
    if (varies(program, step) && !rounding.add(step)) return;
  }
  rounding.apply();
}

}  // namespace kiln::plan
