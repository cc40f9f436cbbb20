// Arranges the axes of a product whose factor is decoded: see ir/decoding.h.
//
// Vectors must run along the source's memory, and all the elements that share a word of it should
// be decoded together. A sum may take its steps in any order, and rows may be made in any order, so
// the axes are split and sorted until a *unit* of the factor is the last few of its rows' axes and
// of the depth's. Within a unit, code is unrolled.
#pragma once

#include "loop/product_axes.h"

namespace kiln::cpu {

struct DecodedAxes {
  loop::Kernel kernel;
  int factor;       // 0 or 1
  loop::Axes unit;  // their extents are powers of two
  int along;        // the one of them that vectors run along
};

// Whether the factor takes arithmetic, beyond widening and padding.
bool is_decoded(const loop::Kernel& kernel, int factor_value);

// Gives the load that reads the most bytes for this value.
int source_load(const loop::Kernel& kernel, const loop::Sweeps& sweeps, int value);

// Gives nothing if no factor is decoded, or if its source does not fill vectors.
std::optional<DecodedAxes> arrange_decoded(const loop::Kernel& kernel, int lanes);

}  // namespace kiln::cpu
