// Arranges the axes of a product whose factor is decoded: see ir/decoding.h.
//
// Vectors must run along the source's memory, and all the elements that share a word of it should
// be decoded together. A sum may take its steps in any order, and rows may be made in any order, so
// the axes are split and sorted until a *unit* of the factor is the last few of its rows' axes and
// of the depth's. Within a unit, code is unrolled.
#pragma once

#include "loop/product_axes.h"

namespace kiln::loop {

struct DecodedAxes {
  Kernel kernel;
  int factor;  // 0 or 1
  Axes unit;   // their extents are powers of two
  int along;   // the one of them that vectors run along
};

struct UnitLimits {
  int64_t lanes;          // elements of the source in a vector
  int64_t usual_vectors;  // of decoded elements, where vectors run along the depth
  int64_t most_vectors;
  int64_t most_rows;
  int64_t least_steps = 1;  // where vectors run along the rows
};

// Gives the value from before a factor is rounded to 16 bits and widened, if it is.
int before_rounding(const Kernel& kernel, int value);

// Whether the factor takes arithmetic, beyond widening and padding.
bool is_decoded(const Kernel& kernel, int factor_value);

// Gives the load that reads the most bytes for this value.
int source_load(const Kernel& kernel, const Sweeps& sweeps, int value);

// Gives the decoded factor with more rows, or kNone.
int decoded_factor(const Kernel& kernel);

// Gives nothing if no factor is decoded, or if its source does not fill vectors.
std::optional<DecodedAxes> arrange_decoded(const Kernel& kernel, const UnitLimits& limits);

}  // namespace kiln::loop
