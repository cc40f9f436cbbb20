#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "base/min_cut.h"
#include "base/text.h"
#include "capture/geometry.h"

namespace kiln::capture {
namespace {

Geometry random_geometry(std::mt19937& random) {
  Geometry geometry{.offset = static_cast<int64_t>(random() % 8)};
  for (size_t rank = random() % 4; rank-- > 0;) {
    geometry.sizes.push_back(1 + static_cast<int64_t>(random() % 4));
    geometry.strides.push_back(std::array{0, 1, 1, 2, 3, 4, 6, 12}.at(random() % 8));
  }
  return geometry;
}

TEST(Geometry, ALocatedElementIsAtTheWindowsAddress) {
  std::mt19937 random(0);
  int located = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const Geometry base = random_geometry(random);
    const Geometry window = random_geometry(random);
    const bool is_in_span = window.offset >= base.offset && window.end() <= base.end();
    ASSERT_TRUE(!base.is_dense() || contains(base, window) == is_in_span) << cat(base, ' ', window);
    if (!contains(base, window)) continue;
    ++located;
    sym::Context context;
    const Exprs map = locate(context, base, window);
    for (int64_t element = 0; element < window.count(); ++element) {
      const Exprs index = unflatten(context.constant(element), context.constants(window.sizes));
      int64_t address = base.offset;
      for (size_t dim = 0; dim < map.size(); ++dim) {
        const int64_t position = substitute(map[dim], sym::Role::kDim, index)->value;
        ASSERT_TRUE(position >= 0 && position < base.sizes[dim]) << cat(base, ' ', window);
        address += position * base.strides[dim];
      }
      ASSERT_EQ(address,
                window.offset + dot(context, index, context.constants(window.strides))->value);
    }
  }
  EXPECT_GT(located, 1000);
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
