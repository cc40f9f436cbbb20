// Looks for sizes in a package's ranges that none of its variants serves.
//
// It samples, and so may miss some. A package refuses those, since each call is checked against
// the variants' domains.
#pragma once

#include "runtime/domain.h"

namespace kiln::capture {

struct Range {
  int64_t least = 0;
  int64_t most = 0;
  int64_t example = 0;
  // Otherwise only the example is tried, and those of 0 and 1 that are in the range.
  bool is_swept = true;
};

// `sizes` are those of the inputs, with symbol k for range k. Of the values that it could give, it
// prefers those that differ little from the example's.
std::optional<std::vector<int64_t>> find_uncovered(std::span<const Range> ranges,
                                                   const Exprs& sizes, std::vector<Domain> domains);

// A condition on the sum of a constant and multiples of the values that a domain is given.
struct LinearCondition {
  bool is_equality = false;                       // or else the sum is not negative
  std::vector<std::pair<size_t, int64_t>> terms;  // a position and its factor
  int64_t constant = 0;
};

std::vector<LinearCondition> linear_conditions(const Domain& domain);

}  // namespace kiln::capture
