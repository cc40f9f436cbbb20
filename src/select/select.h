// The stage that chooses what runs each heavy op: see ir/heavy.h.
#pragma once

#include "select/heavy_op.h"

namespace kiln::select {

// Builds a value for each of the op's results, which is then cast and reshaped to fit. PyTorch
// makes any that are left out, or all of them if this throws Unsupported.
using Chooser = std::function<Results(const HeavyOp&)>;

struct Refusal {
  int site;
  std::string why;
};

struct Selection {
  std::unique_ptr<ir::Graph> graph;
  std::vector<Refusal> refusals;  // for the ops that go to PyTorch as they are
};

// Leaves the imported graph as it is, so that it can be compiled again or reported.
Selection select_heavy_ops(const ir::Graph& imported, const TraitsByDevice& targets,
                           Purpose purpose, const Chooser& choose);

}  // namespace kiln::select
