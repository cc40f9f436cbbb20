// Domains, and the search for the sizes that several of them leave out.
#include <gtest/gtest.h>

#include "base/text.h"
#include "capture/coverage.h"

namespace kiln {
namespace {

using Point = std::vector<int64_t>;

// Over two sizes from 2 on.
Domain domain_where(std::string_view lines) {
  const std::string text =
      cat("size s0 from 2 to 2147483647 hint 8\nsize s1 from 2 to 2147483647 hint 8\n",
          "given [s0, s1]\n", lines, "numbers [s0*s1]\n");
  Scanner in(text);
  Domain domain = parse_domain(in);
  EXPECT_EQ(print(domain), text);
  return domain;
}

std::optional<Point> uncovered(const std::vector<Domain>& domains, int64_t least = 2) {
  sym::Context context;
  const Exprs sizes{context.new_size(0, sym::kInfinity, 0), context.new_size(0, sym::kInfinity, 0)};
  const std::array<capture::Range, 2> ranges{{{least, sym::kInfinity, 8}, {2, 100'000, 8}}};
  return capture::find_uncovered(ranges, sizes, domains);
}

TEST(Domain, GivesItsNumbersOnlyWithin) {
  const Domain domain = domain_where("where mod(s0, 4) == 0\n");
  EXPECT_EQ(domain.admit(Point{8, 3}), Point{24});
  for (const Point& outside : {Point{9, 3}, Point{8, 1}, Point{8}})
    EXPECT_FALSE(domain.admit(outside));
}

TEST(Coverage, FindsSizeOneAndASingleFarValue) {
  EXPECT_FALSE(uncovered({domain_where("")}));
  EXPECT_EQ(uncovered({domain_where("")}, 1), (Point{1, 8}));
  EXPECT_EQ(uncovered({domain_where("where s1 + -77777 != 0\n")}), (Point{8, 77777}));
  EXPECT_FALSE(uncovered({domain_where("where s1 + -177777 != 0\n")}));
}

TEST(Coverage, BothAnswersOfAComparisonCoverAll) {
  const Domain shorter = domain_where("where s0 + -1*s1 >= 0\n");
  const Point found = uncovered({shorter}).value_or(Point{0, 0});
  EXPECT_LT(found[0], found[1]);
  EXPECT_FALSE(uncovered({shorter, domain_where("where -1*s0 + s1 + -1 >= 0\n")}));
}

}  // namespace
}  // namespace kiln
