// Adds what the importer would for a call of mm or addmm, for the passes that precede selection.
#pragma once

#include <functional>

#include "ir/build.h"

namespace kiln::select {

// A matrix as a product's operand, and as the argument of a call in its place.
struct Factor {
  ir::Term value;
  Argument argument;
};

Argument tensor_argument(ir::Value memory);
// Says whether it multiplies two matrices, and at most adds a vector to each row.
bool is_plain_product(const ir::Node& node);
// Gives one of a product's operands unchanged. `find` gives what stands for a node in the new
// graph.
Factor same_factor(const ir::Node& heavy, ir::Role role,
                   const std::function<ir::Term(const ir::Node&)>& find);
// The factors are any addend, the left and the right one. The rest is as in `like`.
ir::Term add_product(ir::Graph& graph, const ir::Node& like, const std::vector<Factor>& factors);

}  // namespace kiln::select
