// Gives the results of an op the expressions that their sizes and strides stand for.
#pragma once

#include "capture/shape_rules.h"

namespace kiln::capture {

// Gives the sizes of an op's results as someone else works them out, or none.
using SizeOracle = std::function<std::vector<Shape>()>;

struct Shaping {
  const Call& call;
  std::vector<Geometry> operands;
  std::set<int> masks;  // the operands that are boolean
  bool is_pointwise = false;
  bool has_sizes_from_data = false;
  SizeOracle oracle;  // It is asked only where Kiln has no rule.
};

// `results` start as they are in the recorded call. Returns whether they follow from the arguments.
// If not, they are a guess or new symbols, so PyTorch must run the op, and the program check them.
// Those after the first `own` are written over operands, and need no guess.
bool shape_results(Symbols& symbols, const Shaping& op, Geometries& results, size_t own);
// An op without a rule pins its operand.
void shape_views(Symbols& symbols, const Shaping& op, Geometries& results);

}  // namespace kiln::capture
