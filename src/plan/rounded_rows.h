// A library's kernel holds its sizes, so a graph of it serves only those. A product can be given
// more rows than it has, if they lie in scratch memory: no row of its result depends on another,
// and nothing reads the extra ones. One graph and one algorithm then serve a range of sizes.
#pragma once

#include "runtime/program.h"

namespace kiln::plan {

// Whether a graph with this step would serve only exact sizes, even after the next function.
bool needs_exact_sizes(const Program& program, const Step& step);

// Rounds up the rows of the segment's products, unless another step needs exact sizes anyway.
void round_rows(Program& program, const Segment& segment);

}  // namespace kiln::plan
