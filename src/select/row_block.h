// Builds one block of the rows of a product's wide values, and of what they need.
#pragma once

#include <unordered_map>

#include "select/imported_product.h"
#include "select/wide_uses.h"

namespace kiln::select {

// The graph that takes the place of the product's, while it stands at the anchor.
class EarlyValues {
 public:
  // `copies` has, by id, the nodes that the new graph has already.
  EarlyValues(const WideUses& uses, ir::Graph& graph, const std::vector<ir::Value>& copies)
      : uses_(uses), graph_(graph), copies_(copies) {}

  // Gives the value for a scale of one. Throws ir::Unsupported if it cannot be known yet.
  ir::Term whole(const ir::Node& node);
  const WideUses& uses() const { return uses_; }
  ir::Graph& graph() const { return graph_; }

 private:
  const WideUses& uses_;
  ir::Graph& graph_;
  const std::vector<ir::Value>& copies_;
  std::unordered_map<const ir::Node*, ir::Value> moved_;
};

// Rows past the last repeat it, so that all blocks have one size and share their kernels. Whatever
// does not work row by row throws ir::Unsupported.
class RowBlock {
 public:
  RowBlock(EarlyValues& early, Expr start, Expr length)
      : early_(early), rows_(early.uses().product->shape[0]), start_(start), length_(length) {}

  // Whether the exit is a sum over all rows. Otherwise it has a row for each.
  bool is_total(const ir::Node& exit) const;
  // Gives this block's rows of the exit as a matrix, or else its share added to `so_far`.
  ir::Term build(const ir::Node& exit, ir::Term so_far);
  // Whether a wide value has been reduced along its rows, as in a softmax.
  bool reduces_rows() const { return reduces_rows_; }

 private:
  std::optional<int> leading_dims(const ir::Node& node) const;
  bool keeps_rows(const ir::Node& reduction) const;
  bool reads_wide_rows(const ir::Node& node);
  ir::Term rows_of(const ir::Node& node);
  ir::Term compute(const ir::Node& node);
  ir::Term cut(const ir::Node& node, bool is_transposed = false);
  std::optional<Expr> column_within(const ir::Node& source, const Exprs& map, const Shape& domain,
                                    int leading) const;
  ir::Term compute_view(const ir::Node& node);
  ir::Term compute_scatter(const ir::Node& node);
  ir::Term compute_product(const ir::Node& node, ir::Term so_far);
  ir::Term matrix_rows(const ir::Node& matrix, bool is_transposed);
  ir::Term without_repeats(ir::Term x) const;
  Factor block_factor(const ir::Node& matrix, bool is_transposed);
  Factor whole_factor(const ir::Node& heavy, ir::Role role);

  EarlyValues& early_;
  Expr rows_;
  Expr start_;
  Expr length_;
  bool reduces_rows_ = false;
  std::unordered_map<const ir::Node*, ir::Value> built_;
  std::unordered_map<const ir::Node*, bool> reads_wide_rows_;
  std::unordered_map<ir::Value, ir::Value> stored_;
};

}  // namespace kiln::select
