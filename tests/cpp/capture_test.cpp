#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "base/min_cut.h"
#include "base/text.h"
#include "capture/geometry.h"

namespace kiln::capture {
namespace {

Geometry random_geometry(sym::Context& context, std::mt19937& random) {
  Geometry geometry{{{}, {}, context.constant(static_cast<int64_t>(random() % 8))}};
  for (size_t rank = random() % 4; rank-- > 0;) {
    geometry.sizes.push_back(context.constant(1 + static_cast<int64_t>(random() % 4)));
    geometry.strides.push_back(
        context.constant(std::array{0, 1, 1, 2, 3, 4, 6, 12}.at(random() % 8)));
  }
  return geometry;
}

// Where the one symbol, if there is any, has this value.
void expect_located(const Geometry& base, const Geometry& window, const Exprs& map, int64_t size) {
  sym::Context& context = base.context();
  const auto fixed = [&](Expr e) {
    return substitute(e, sym::Role::kSize, Exprs{context.constant(size)});
  };
  const Geometry whole = base.map(fixed);
  const Geometry part = window.map(fixed);
  for (int64_t element = 0; element < part.count()->value; ++element) {
    const Exprs index = unflatten(context.constant(element), part.sizes);
    int64_t address = whole.offset->value;
    for (size_t dim = 0; dim < map.size(); ++dim) {
      const int64_t position = sym::evaluate(map[dim], [&](Expr variable) {
        return variable->role == sym::Role::kSize ? size : index[variable->value]->value;
      });
      ASSERT_TRUE(position >= 0 && position < whole.sizes[dim]->value) << cat(base, ' ', window);
      address += position * whole.strides[dim]->value;
    }
    ASSERT_EQ(address, (part.offset + dot(context, index, part.strides))->value)
        << cat(base, ' ', window);
  }
}

TEST(Geometry, ALocatedElementIsAtTheWindowsAddress) {
  std::mt19937 random(0);
  int located = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    sym::Context context;
    const Geometry base = random_geometry(context, random);
    const Geometry window = random_geometry(context, random);
    const bool is_in_span =
        window.offset->value >= base.offset->value && window.end()->value <= base.end()->value;
    ASSERT_TRUE(!base.is_dense() || contains(base, window) == is_in_span) << cat(base, ' ', window);
    if (!contains(base, window)) continue;
    ++located;
    const auto assume = [](const Condition& condition) { EXPECT_TRUE(condition.is_certain()); };
    expect_located(base, window, locate(base, window, assume), 0);
  }
  EXPECT_GT(located, 1000);
}

TEST(Geometry, ASymbolicWindowIsLocatedWhereverItsAssumptionsHold) {
  std::mt19937 random(0);
  int elsewhere = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    sym::Context context;
    const Expr size = context.new_size(2, 100, 4);
    const auto with_symbols = [&](Expr e) {
      return e->value > 2 && random() % 4 != 0
                 ? size * (e->value / 3) + (e->value - e->value / 3 * 4)
                 : e;
    };
    Geometry base = random_geometry(context, random).map(with_symbols);
    base = {{base.sizes, contiguous_strides(base.sizes), context.constant(0)}};
    const Geometry window = random_geometry(context, random).map(with_symbols);
    if (!contains(base, window)) continue;
    std::vector<Condition> assumed;
    const Exprs map = locate(base, window, [&](const Condition& own) { assumed.push_back(own); });
    for (const int64_t value : {3, 4, 7}) {
      const auto holds = [&](const Condition& own) {
        return own.holds_for(sym::evaluate(own.expr, [&](Expr) { return value; }));
      };
      ASSERT_TRUE(value != 4 || std::ranges::all_of(assumed, holds));
      if (!std::ranges::all_of(assumed, holds)) continue;
      elsewhere += value != 4 ? 1 : 0;
      expect_located(base, window, map, value);
    }
  }
  EXPECT_GT(elsewhere, 1000);
}

TEST(FlowNetwork, NoCutIsCheaper) {
  constexpr int kVertices = 9;
  std::mt19937 random(0);
  for (int trial = 0; trial < 500; ++trial) {
    FlowNetwork network(kVertices);
    std::vector<std::array<int, 3>> edges(24);
    for (auto& [from, to, capacity] : edges) {
      from = static_cast<int>(random() % kVertices);
      to = static_cast<int>(random() % kVertices);
      capacity = static_cast<int>(random() % 10);
      network.connect(from, to, capacity);
    }
    // A bit for each vertex on the side of the sink, which is vertex 1.
    const auto price = [&](unsigned beyond) {
      int total = 0;
      for (const auto& [from, to, capacity] : edges)
        total += (beyond >> from & 1) < (beyond >> to & 1) ? capacity : 0;
      return total;
    };
    const std::vector<bool> sides = network.cut(0, 1);
    unsigned found = 0;
    for (int vertex = 0; vertex < kVertices; ++vertex) found |= (sides[vertex] ? 1U : 0U) << vertex;
    ASSERT_EQ(found % 4, 2);
    for (unsigned other = 2; other < 1U << kVertices; other += 4)
      ASSERT_LE(price(found), price(other));
  }
}

}  // namespace
}  // namespace kiln::capture
