// The index simplifier keeps every expression's value, and its bounds and proofs are sound.
#include <gtest/gtest.h>

#include <random>

#include "base/text.h"
#include "sym/layout.h"

namespace kiln::sym {
namespace {

int64_t floor_div(int64_t a, int64_t b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

// An expression beside its value at one point, worked out without the simplifier.
struct Sample {
  Expr expr;
  int64_t value;
};

class RandomExpressions {
 public:
  explicit RandomExpressions(unsigned seed) : random_(seed) {
    for (int k = 0; k < 2; ++k) {
      const int64_t lo = between(1, 3);
      sizes_.push_back({context.new_size(lo, k == 0 ? kInfinity : 40, lo + 4), between(lo, 12)});
    }
    for (int k = 0; k < 3; ++k) {
      const Sample extent = positive();
      indices_.push_back({context.index(Role::kDim, k, extent.expr), between(0, extent.value - 1)});
    }
  }

  Sample any(int depth) {
    if (depth == 0)
      return between(0, 2) != 0 ? indices_[between(0, 2)]
                                : (between(0, 1) != 0 ? positive() : constant(-9, 9));
    const Sample a = any(depth - 1);
    const int64_t choice = between(0, 8);
    const Sample b =
        choice < 4 ? any(depth - 1) : (between(0, 9) == 0 ? constant(-4, -1) : positive());
    switch (choice) {
      case 0:
        return {a.expr + b.expr, a.value + b.value};
      case 1:
        return {a.expr - b.expr, a.value - b.value};
      case 2:
        return {min(a.expr, b.expr), std::min(a.value, b.value)};
      case 3:
        return {max(a.expr, b.expr), std::max(a.value, b.value)};
      case 4:
        return {a.expr * b.expr, a.value * b.value};
      case 5:
        return {a.expr / b.expr, floor_div(a.value, b.value)};
      case 6:
        return {a.expr % b.expr, a.value - floor_div(a.value, b.value) * b.value};
      default:
        const Sample c = any(depth - 1);
        return {a.expr * b.expr + c.expr, a.value * b.value + c.value};
    }
  }

  Sample positive() {
    const Sample size = sizes_[between(0, 1)];
    const Sample factor = constant(1, 8);
    if (between(0, 1) == 0) return factor;
    return between(0, 1) == 0 ? size : Sample{size.expr * factor.expr, size.value * factor.value};
  }

  int64_t value_of(Expr e) const {
    return evaluate(
        e, [&](Expr v) { return (v->role == Role::kSize ? sizes_ : indices_)[v->value].value; });
  }

  Expr reparsed(Expr e) {
    const std::string text = cat(e);
    Scanner in(text);
    return parse(in, context, [&](Role, int64_t number) { return indices_[number].expr; });
  }

  Context context;

 private:
  int64_t between(int64_t lo, int64_t hi) { return std::uniform_int_distribution(lo, hi)(random_); }

  Sample constant(int64_t lo, int64_t hi) {
    const int64_t value = between(lo, hi);
    return {context.constant(value), value};
  }

  std::mt19937 random_;
  std::vector<Sample> sizes_;
  std::vector<Sample> indices_;
};

TEST(Sym, RandomExpressionsKeepTheirValues) {
  for (unsigned seed = 0; seed < 20000; ++seed) {
    RandomExpressions random(seed);
    const auto [e, value] = random.any(1 + static_cast<int>(seed % 4));
    SCOPED_TRACE(cat("seed ", seed, ": ", e));
    ASSERT_EQ(random.value_of(e), value);
    ASSERT_TRUE(e->lo <= value && value <= e->hi);
    ASSERT_TRUE(!is_nonnegative(e) || value >= 0);
    ASSERT_TRUE(!is_nonnegative(-e - 1) || value < 0);
    ASSERT_TRUE(!is_multiple(e, 4) || value % 4 == 0);
    ASSERT_EQ(random.value_of(random.reparsed(e)), value);
    const auto [divisor, amount] = random.positive();
    if (const auto quotient = exact_div(e, divisor)) {
      ASSERT_EQ(random.value_of(*quotient) * amount, value);
    }
  }
}

TEST(Sym, HugeBoundsDoNotWrapIntoProofs) {
  Context context;
  const Expr size = context.new_size(8, kInfinity, 8);
  for (const int64_t extent : {kInfinity, kInfinity - 2, kInfinity / 2}) {
    const Expr position = context.index(Role::kLane, 0, context.constant(extent));
    for (const Expr e : {position, position * 4, position / 3 * 9})
      EXPECT_FALSE(is_less(e, size - 5)) << cat(e);
  }
}

TEST(Sym, EqualPolynomialsAreOneObject) {
  Context context;
  const Expr a = context.new_size(2, kInfinity, 8);
  const Expr b = context.new_size(2, kInfinity, 8);
  EXPECT_EQ((a + b) * (a - b), a * a - b * b);
}

TEST(Sym, FlatteningAndSplittingCancel) {
  Context context;
  const Shape shape{context.new_size(2, kInfinity, 8), context.constant(12),
                    context.new_size(2, kInfinity, 5)};
  const Exprs index = context.indices(Role::kDim, shape);
  EXPECT_EQ(unflatten(dot(context, index, contiguous_strides(shape)), shape), index);
  const Expr flat = context.index(Role::kDim, 0, element_count(context, shape));
  EXPECT_EQ(dot(context, unflatten(flat, shape), contiguous_strides(shape)), flat);
}

}  // namespace
}  // namespace kiln::sym
