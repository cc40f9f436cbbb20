#include "loop/decoded_axes.h"

#include <algorithm>
#include <numeric>

#include "loop/axes.h"

namespace kiln::loop {
namespace {

constexpr int64_t kMostFields = 16;  // elements in a word
constexpr int64_t kUsualSteps = 4;

std::vector<int> needed_for(const Sweeps& sweeps, int value) {
  return sweeps.needed({value}, [](int) { return false; });
}

// These say in which order axes are sorted.
enum class Place : uint8_t { kOuter, kUnrolled, kVectors };

class Arrangement {
 public:
  Arrangement(Kernel kernel, int factor, int value, const UnitLimits& limits)
      : kernel_(std::move(kernel)),
        factor_(factor),
        value_(value),
        limits_(limits),
        places_(kernel_.axes.size(), Place::kOuter) {}

  std::optional<DecodedAxes> run() {
    while (split_at_a_boundary()) {
    }
    const int along = find_places();
    if (along == kNone || unit_size() / extent(along) > kMostFields) return std::nullopt;
    const bool is_along_depth = kernel_.axes[along].reduced;
    const int64_t fields = unit_size() / extent(along);
    // A short run, such as a group with one scale, is best taken whole.
    const bool is_short = is_along_depth && std::has_single_bit<uint64_t>(extent(along)) &&
                          unit_size() <= limits_.most_vectors / 2 * limits_.lanes;
    const int64_t most = is_along_depth ? std::max<int64_t>(limits_.usual_vectors / fields, 1) : 1;
    if (!is_short) take_from(along, std::gcd(extent(along), most * limits_.lanes), Place::kVectors);
    if (!is_along_depth && unit_size(true) == 1) unroll_some_steps(fields);
    if (unit_size(false) > limits_.most_rows) return std::nullopt;
    return sorted();
  }

 private:
  // It is 0 for an extent that varies.
  int64_t extent(int axis) const { return kernel_.axes[axis].extent.constant().value_or(0); }

  int64_t unit_size(std::optional<bool> is_reduced = {}) const {
    int64_t size = 1;
    for (int axis = 0; axis < std::ssize(places_); ++axis) {
      if (places_[axis] != Place::kOuter && is_reduced != !kernel_.axes[axis].reduced)
        size *= extent(axis);
    }
    return size;
  }

  // Gives the inner part of the axis this place, and returns its number.
  int take_from(int axis, int64_t inner, Place place) {
    if (extent(axis) != inner) {
      const Expr size = kernel_.context->constant(inner);
      split_axis(kernel_, axis, kernel_.axes[axis].extent / size, size);
      places_.insert(places_.begin() + axis++, Place::kOuter);
    }
    places_[axis] = place;
    return axis;
  }

  // The parts of a concatenation get an axis of their own, which decides its conditions.
  bool split_at_a_boundary() {
    for (const int id : needed_for(Sweeps(kernel_), value_)) {
      const Instruction& own = kernel_.body[id];
      for (int axis = 0; own.code == Code::kCondition && axis < std::ssize(places_); ++axis) {
        const auto boundary = (kernel_.axes[axis].variable - own.expr).constant();
        const int64_t part = std::gcd(boundary.value_or(1), extent(axis));
        if (part <= 1 || part >= extent(axis) || extent(axis) > part * kMostFields) continue;
        take_from(axis, part, Place::kOuter);
        return true;
      }
    }
    return false;
  }

  // Returns the axis for vectors.
  int find_places() {
    const Sweeps sweeps(kernel_);
    const ProductAxes roles(kernel_, sweeps);
    const Expr source = kernel_.body[source_load(kernel_, sweeps, value_)].expr;
    const std::vector<int> all = needed_for(sweeps, value_);
    Axes own = roles.rows[factor_];
    own.insert(own.end(), roles.depth.begin(), roles.depth.end());
    int along = kNone;
    for (const int axis : own) {
      const Expr variable = kernel_.axes[axis].variable;
      const Expr step = stride_along(source, variable);
      if (step && step.is(1) && extent(axis) > 0 && extent(axis) % limits_.lanes == 0) {
        along = axis;
        continue;
      }
      const bool picks_a_field = !source.uses(variable) || std::ranges::any_of(all, [&](int id) {
        return kernel_.body[id].code == Code::kCondition && sweeps.depends_on(id, axis);
      });
      if (picks_a_field && extent(axis) <= kMostFields &&
          std::has_single_bit<uint64_t>(extent(axis)))
        places_[axis] = Place::kUnrolled;
    }
    if (along != kNone) places_[along] = Place::kVectors;
    return along;
  }

  // Where vectors run along the rows, each visit to the sums should add several steps.
  void unroll_some_steps(int64_t fields) {
    const int last = static_cast<int>(places_.size()) - 1;
    const int64_t steps =
        std::gcd(extent(last), std::clamp(kMostFields / fields, limits_.least_steps, kUsualSteps));
    if (extent(last) > 0 && steps > 1) take_from(last, steps, Place::kUnrolled);
  }

  DecodedAxes sorted() {
    std::vector<int> order(places_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(
        order, {}, [&](int axis) { return std::pair(kernel_.axes[axis].reduced, places_[axis]); });
    reorder_axes(kernel_, order);
    DecodedAxes result{std::move(kernel_), factor_};
    for (int axis = 0; axis < std::ssize(order); ++axis) {
      if (places_[order[axis]] != Place::kOuter) result.unit.push_back(axis);
      if (places_[order[axis]] == Place::kVectors) result.along = axis;
    }
    return result;
  }

  Kernel kernel_;
  int factor_;
  int value_;
  UnitLimits limits_;
  std::vector<Place> places_;  // by axis
};

}  // namespace

int before_rounding(const Kernel& kernel, int value) {
  const Instruction& widened = kernel.body[value];
  if (!widened.applies(ir::Op::kCast)) return value;
  const Instruction& rounded = kernel.body[widened.arguments[0]];
  const bool rounds = rounded.applies(ir::Op::kCast) && is_half(rounded.dtype) &&
                      kernel.body[rounded.arguments[0]].dtype == DType::kF32;
  return rounds ? rounded.arguments[0] : value;
}

bool is_decoded(const Kernel& kernel, int factor_value) {
  return std::ranges::any_of(needed_for(Sweeps(kernel), factor_value), [&](int id) {
    const Instruction& own = kernel.body[id];
    if (own.code != Code::kApply || own.dtype == DType::kBool) return false;
    return own.op != ir::Op::kWhere &&
           !(own.op == ir::Op::kCast && is_half(kernel.body[own.arguments[0]].dtype));
  });
}

int source_load(const Kernel& kernel, const Sweeps& sweeps, int value) {
  const auto bytes = [&](int id) -> int64_t {
    const Instruction& own = kernel.body[id];
    return own.code == Code::kLoad ? element_count(own.buffer)->hint * bytes_of(own.dtype) : -1;
  };
  const int largest = std::ranges::max(needed_for(sweeps, value), {}, bytes);
  return bytes(largest) < 0 ? kNone : largest;
}

int decoded_factor(const Kernel& kernel) {
  const Sweeps sweeps(kernel);
  const ProductAxes roles(kernel, sweeps);
  const auto value = [&](int factor) { return kernel.body[roles.sum].arguments[factor]; };
  const auto decoded_rows = [&](int factor) {
    return is_decoded(kernel, value(factor)) && source_load(kernel, sweeps, value(factor)) != kNone
               ? extent_of(kernel, roles.rows[factor])->hint
               : 0;
  };
  const int factor = decoded_rows(0) > decoded_rows(1) ? 0 : 1;
  return decoded_rows(factor) != 0 ? factor : kNone;
}

std::optional<DecodedAxes> arrange_decoded(const Kernel& kernel, const UnitLimits& limits) {
  const int factor = decoded_factor(kernel);
  if (factor == kNone) return std::nullopt;
  const int sum = ProductAxes(kernel, Sweeps(kernel)).sum;
  return Arrangement(kernel, factor, kernel.body[sum].arguments[factor], limits).run();
}

}  // namespace kiln::loop
