// Counts the live uses of an imported graph's values. A plain product's call and result are only
// another way to make it, so their uses are the product's, and they use nothing themselves.
#pragma once

#include "ir/graph.h"

namespace kiln::select {

class Uses {
 public:
  explicit Uses(const ir::Graph& graph);

  int count(const ir::Node& node) const { return counts_[node.id]; }
  // Other calls take a product's result from its own call.
  int id_of_value(const ir::Node& node) const {
    return products_[node.id] != nullptr ? products_[node.id]->id : node.id;
  }

 private:
  std::vector<int> counts_;
  std::vector<const ir::Node*> products_;  // by the ids of their calls and results
};

}  // namespace kiln::select
