#include "targets/cuda/index_width.h"

#include <algorithm>

namespace kiln::cuda {
namespace {

// How far past its end the spare threads of a reduction or a product may count.
constexpr double kMostOvershoot = 1 << 13;

// How far above and below zero a partial sum may lie, in whatever order the terms are added.
struct Reach {
  explicit Reach(Expr e) {
    if (e->kind != sym::Kind::kSum) {
      add(e->lo, e->hi, 1);
      return;
    }
    add(e->value, e->value, 1);
    for (const auto& [factor, term] : e->terms) add(term->lo, term->hi, factor);
  }

  void add(int64_t lo, int64_t hi, int64_t factor) {
    const auto scaled = [&](int64_t end) {
      return static_cast<double>(end) * static_cast<double>(factor);
    };
    above += std::max({scaled(lo), scaled(hi), 0.0});
    below -= std::min({scaled(lo), scaled(hi), 0.0});
  }

  double above = 0;
  double below = 0;
};

bool fits(Expr e, double overshoot = 0) {
  const Reach reach(e);
  return std::max(reach.above + overshoot, reach.below) <= INT32_MAX &&
         std::ranges::all_of(e->terms, [](const sym::ScaledExpr& term) { return fits(term.expr); });
}

// The operands of the divisions and extremes in a polynomial.
bool inner_parts_fit(Expr e) {
  const bool is_polynomial = e->kind == sym::Kind::kSum || e->kind == sym::Kind::kProduct;
  return std::ranges::all_of(e->terms, [&](const sym::ScaledExpr& term) {
    return is_polynomial ? inner_parts_fit(term.expr) : fits(term.expr);
  });
}

// An access stays within its buffer, which often bounds it better than its terms' own bounds do.
bool address_fits(const loop::Instruction& access) {
  if (fits(access.expr)) return true;
  const Expr last = span_of(*access.buffer) - 1;
  return static_cast<double>(last->hi) + Reach(access.expr).below <= INT32_MAX &&
         inner_parts_fit(access.expr);
}

}  // namespace

bool fits_32_bits(const loop::Kernel& kernel, const LaunchShape& shape) {
  const auto instruction_fits = [](const loop::Instruction& own) {
    if (own.is_access()) return address_fits(own);
    return !own.expr || is_plain_number(own) || fits(own.expr);
  };
  const auto axis_fits = [&](const loop::Axis& axis) {
    const bool is_alone = kernel.axes.size() == 1;
    return fits(axis.extent, !is_alone ? kMostOvershoot : shape.packed ? 0 : shape.lanes);
  };
  // The spare threads of a map compare without a sign, and leave.
  const double overshoot = shape.element_digits.empty() ? 0 : kMostOvershoot;
  return std::ranges::all_of(kernel.body, instruction_fits) &&
         std::ranges::all_of(kernel.axes, axis_fits) &&
         fits(count(*kernel.context, shape.row_digits), overshoot) &&
         fits(count(*kernel.context, shape.element_digits), overshoot);
}

}  // namespace kiln::cuda
