// Turns a graph with layouts into an ordered list of fused kernels and calls.
#pragma once

#include <deque>
#include <variant>

#include "ir/target.h"
#include "loop/kernel.h"

namespace kiln::loop {

struct Schedule {
  std::vector<std::variant<Kernel, const ir::Node*>> steps;  // kernels, and call nodes
  std::vector<std::vector<const ir::Node*>> values;  // by step: the kept ones that it computes
  std::deque<ir::Node> partial_results;  // of split reductions; their ids follow the graph's
};

Schedule fuse(const ir::Graph& graph, const Targets& targets);

std::string print(const Schedule& schedule);

}  // namespace kiln::loop
