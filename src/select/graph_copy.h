// Copies an imported graph node by node, while selection replaces its heavy ops.
//
// The importer offers each heavy op its operands in eager's layouts, as copies. Those are made only
// if they are asked for. The other way, a result that PyTorch makes is in eager's layout already,
// so the importer's copies of it are dropped.
#pragma once

#include <unordered_map>

#include "ir/graph.h"

namespace kiln::select {

class GraphCopy {
 public:
  explicit GraphCopy(const ir::Graph& original);

  ir::Graph& graph() { return *graph_; }
  std::unique_ptr<ir::Graph> take_graph() { return std::move(graph_); }

  void add(const ir::Node& original);
  void replace(const ir::Node& original, ir::Value value) { copies_[original.id] = value; }
  // Adds a result of a heavy op's call, which is left to PyTorch.
  void keep_result(const ir::Node& original);

  // Gives what stands for a value that has been passed, and makes it now if it was only offered.
  ir::Value find(const ir::Node& original);
  // Gives a tensor argument of a call, with the id of its operand's copy as its number.
  Argument find(const ir::Node& call, Argument argument);

 private:
  ir::Value duplicate(const ir::Node& original);
  ir::Value copy_in_memory(const ir::Node& original, bool is_offered);
  void drop_needless_layout(const ir::Node& call, Argument& argument) const;

  std::unique_ptr<ir::Graph> graph_;
  // These three are by the original's id.
  std::vector<ir::Value> copies_;
  std::vector<bool> is_offered_;
  std::vector<bool> is_kept_result_;
  // By source: the offered copies that have been made, and that only heavy ops have used.
  std::unordered_map<ir::Value, std::vector<ir::Value>> unclaimed_;
};

}  // namespace kiln::select
