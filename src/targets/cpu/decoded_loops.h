// The loops over the units of a decoded factor. Each covers the depth from `k` to `k_end`, and the
// rows from `begin` to `end`. All four are multiples of a unit.
#pragma once

#include "targets/cpu/product_writer.h"

namespace kiln::cpu {

// These two serve a factor whose vectors run along the depth.

// Puts the rows into `stage`, `pitch` words apart.
void decode_rows(ProductWriter& writer, const std::string& begin, const std::string& end,
                 int64_t pitch, Format format, int64_t most_steps);
// Adds each row's product with the one row of `few` to `sums`. A unit must have one row.
void decode_and_multiply_rows(ProductWriter& writer, const std::string& begin,
                              const std::string& end, int64_t most_steps);

// These two serve a factor whose vectors run along its rows, of which they take at most so many.
inline constexpr int64_t kMostRowsAcross = 1024;

// Packs the rows into `panels`.
void decode_panels(ProductWriter& writer, const std::string& begin, const std::string& end,
                   Format format);
// Adds the products with `count` rows of `few` to `sums`, whose rows are `pitch` apart.
void decode_and_add_steps(ProductWriter& writer, const std::string& begin, const std::string& end,
                          int64_t pitch);

}  // namespace kiln::cpu
