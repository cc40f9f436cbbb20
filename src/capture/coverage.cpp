#include "capture/coverage.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "runtime/host.h"
#include "sym/terms.h"

namespace kiln::capture {
namespace {

using Point = std::vector<int64_t>;
using Relation = Condition::Relation;

constexpr int64_t kLargestTried = 1 << 20;
// So many sizes on each side of the example are tried one by one.
constexpr int64_t kNear = 150;
constexpr size_t kMostCorners = 1024;
constexpr size_t kMostCornersSwept = 16;
constexpr int kRandomPoints = 2000;

// It holds for any tensor that fits in memory.
bool only_guards_overflow(const Condition& condition) {
  const Expr e = condition.expr;
  return condition.relation == Relation::kNonnegative && e->kind == sym::Kind::kSum &&
         e->value >= int64_t{1} << 30;
}

// A condition tends to change its answer near its constant, divided by one of its factors.
std::set<int64_t> find_landmarks(const std::vector<Domain>& domains) {
  std::set<int64_t> found;
  const auto note = [&](Expr e) {
    if (e->kind != sym::Kind::kSum || e->value < -kLargestTried || e->value > kLargestTried) return;
    for (const sym::ScaledExpr& term : e->terms) {
      for (int64_t shift = -2; shift <= 2; ++shift)
        found.insert(std::abs(e->value / term.coefficient) + shift);
    }
  };
  for (const Domain& domain : domains) {
    for (const Condition& condition : domain.conditions) sym::visit(condition.expr, note);
  }
  for (int64_t size = 2; size <= kLargestTried; size += size / 4 + 1) found.insert(size);
  return found;
}

// The smaller ones come first, and on each side the nearest.
Point sweep_of(const Range& range, std::set<int64_t> values) {
  for (int64_t k = 0; k <= kNear; ++k)
    values.insert({range.least + k, range.example - k, range.example + k});
  values.insert(std::min(range.most, kLargestTried));
  Point sweep(values.lower_bound(range.least), values.upper_bound(range.most));
  std::reverse(sweep.begin(), std::ranges::lower_bound(sweep, range.example));
  return sweep;
}

// The example, with each choice of sizes made 1 or 0.
std::vector<Point> corners_of(std::span<const Range> ranges) {
  std::vector<Point> corners(1);
  for (const Range& range : ranges) corners[0].push_back(range.example);
  for (size_t k = 0; k < ranges.size(); ++k) {
    const size_t count = std::min(corners.size(), kMostCorners);
    for (int64_t size = std::min<int64_t>(1, ranges[k].most); size >= ranges[k].least; --size) {
      for (size_t corner = 0; corner < count; ++corner) {
        corners.push_back(corners[corner]);
        corners.back()[k] = size;
      }
    }
  }
  return corners;
}

}  // namespace

std::optional<Point> find_uncovered(std::span<const Range> ranges, const Exprs& sizes,
                                    std::vector<Domain> domains) {
  for (Domain& domain : domains) std::erase_if(domain.conditions, only_guards_overflow);
  Point given(sizes.size());
  const auto is_uncovered = [&](const Point& point) {
    std::ranges::transform(sizes, given.begin(), [&](Expr e) { return evaluate(e, point); });
    const auto serving = std::ranges::find_if(
        domains, [&](const Domain& domain) { return domain.admit(given).has_value(); });
    if (serving == domains.end())
      return std::ranges::all_of(given, [](int64_t n) { return n >= 0; });
    std::iter_swap(domains.begin(), serving);
    return false;
  };
  std::vector<Point> corners = corners_of(ranges);
  for (const Point& corner : corners) {
    if (is_uncovered(corner)) return corner;
  }
  corners.resize(std::min(corners.size(), kMostCornersSwept));
  const std::set<int64_t> landmarks = find_landmarks(domains);
  for (size_t k = 0; k < ranges.size(); ++k) {
    if (!ranges[k].is_swept) continue;
    const Point sweep = sweep_of(ranges[k], landmarks);
    for (Point point : corners) {
      for (const int64_t value : sweep) {
        point[k] = value;
        if (is_uncovered(point)) return point;
      }
    }
  }
  // These are for conditions between sizes. They grow, so that the first to be found is small.
  std::mt19937 random(0);
  Point point = corners[0];
  for (int trial = 0; trial < kRandomPoints; ++trial) {
    const auto reach = static_cast<int64_t>(std::exp2(2 + 10.0 * trial / kRandomPoints));
    for (size_t k = 0; k < ranges.size(); ++k) {
      const auto step = static_cast<int64_t>(random()) % reach;
      if (ranges[k].is_swept) point[k] = std::min(ranges[k].least + step, ranges[k].most);
    }
    if (is_uncovered(point)) return point;
  }
  return std::nullopt;
}

std::vector<LinearCondition> linear_conditions(const Domain& domain) {
  std::vector<LinearCondition> found;
  for (const Condition& condition : domain.conditions) {
    if (condition.relation == Relation::kNonzero || only_guards_overflow(condition)) continue;
    const sym::Polynomial whole = sym::expand(condition.expr);
    LinearCondition own{condition.relation == Relation::kZero, {}, whole.constant};
    for (const auto& [factor, term] : whole.terms) {
      if (const auto place = std::ranges::find(domain.given, term); place != domain.given.end())
        own.terms.emplace_back(place - domain.given.begin(), factor);
    }
    if (!own.terms.empty() && own.terms.size() == whole.terms.size()) found.push_back(own);
  }
  return found;
}

}  // namespace kiln::capture
