// A whole program in loop IR. Its buffers are the values of a graph that have strides.
#pragma once

#include <deque>
#include <variant>

#include "loop/kernel.h"

namespace kiln::loop {

struct Schedule {
  std::vector<std::variant<Kernel, const ir::Node*>> steps;  // kernels, and call nodes
  std::vector<std::vector<const ir::Node*>> values;  // by step: the kept ones that it computes
  std::deque<ir::Node> partial_results;  // of split reductions; their ids follow the graph's

  // Adds a flat buffer to `partial_results`.
  const ir::Node* add_partial_result(ir::Graph& graph, DType dtype, Device device, Expr elements);
};

std::string print(const Schedule& schedule);
// The text names the values of `graph` by their numbers.
Schedule parse(std::string_view text, ir::Graph& graph);
// Throws if a kernel is malformed, or reads a value that no earlier step has made.
void verify(const Schedule& schedule, const ir::Graph& graph);

}  // namespace kiln::loop
