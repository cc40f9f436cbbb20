#include "select/used_rows.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "select/imported_product.h"
#include "select/uses.h"

namespace kiln::select {
namespace {

using ir::Node;
using ir::Prim;
using ir::Role;
using ir::Term;
using ir::Value;

// Each rewrite copies the graph.
constexpr int kMostRewrites = 8;

// A value's rows are counted by all its dimensions but the last.
template <typename Items>
std::span<const Expr> leading(const Items& items) {
  return std::span(items).first(items.size() - 1);
}

Expr row_count(const Node& node) { return element_count(context_of(&node), leading(node.shape)); }

Expr row_at(const Node& node, const Exprs& index) {
  const std::span<const Expr> sizes = leading(node.shape);
  return dot(context_of(&node), leading(index), contiguous_strides({sizes.begin(), sizes.end()}));
}

// Says whether each of a view's rows is made from one row of its source, and all in the same way.
bool takes_rows(const Node& view) {
  if (!view.is_plain_view() || view.rank() < 2 || view.operands[0]->rank() < 2) return false;
  const Exprs at = ir::dim_variables(context_of(&view), view.shape);
  const auto is_used_by = [](Expr e) { return [e](Expr x) { return !x.is(0) && e.uses(x); }; };
  return !is_used_by(row_at(*view.operands[0], view.map))(at.back()) &&
         std::ranges::none_of(leading(at), is_used_by(view.map.back()));
}

// Gives the operands whose rows make the same rows of the node, or nothing if it mixes rows.
std::vector<const Node*> row_operands(const Node& node) {
  if (node.rank() < 2) return {};
  if (is_plain_product(node)) return {operand_in_role(node, Role::kLeft)};
  const bool keeps_rows =
      node.prim == Prim::kPointwise || node.prim == Prim::kCopy ||
      (node.prim == Prim::kReduce && node.dims == std::vector{node.rank() - 1}) ||
      (takes_rows(node) && row_count(node) == row_count(*node.operands[0]) &&
       row_at(*node.operands[0], node.map) ==
           row_at(node, ir::dim_variables(context_of(&node), node.shape)));
  if (!keeps_rows) return {};
  return {node.operands.begin(), node.operands.end()};
}

// A size from data may not be known yet where the rows are computed.
bool picks_few_rows(const Node& view) {
  if (!takes_rows(view) || 2 * row_count(view)->hint > row_count(*view.operands[0])->hint)
    return false;
  const Node& source = *view.operands[0];
  bool is_known = true;
  for (const Expr e : {row_count(view), row_at(source, view.map)}) {
    sym::visit(e, [&](Expr part) {
      if (part->kind == sym::Kind::kVar && part->role == sym::Role::kSize)
        is_known &= row_count(source).uses(part);
    });
  }
  return is_known;
}

// Gives the ids of the row-wise values that only the view needs, or none if no product is among
// them.
std::set<int> find_narrowed(const Node& view, const Uses& uses) {
  std::set<int> found;
  bool has_product = false;
  std::map<int, int, std::greater<>> seen{{uses.id_of_value(*view.operands[0]), 1}};
  for (const auto& [id, count] : seen) {
    const Node& node = *view.graph->nodes()[id];
    const std::vector<const Node*> operands = row_operands(node);
    if (count != uses.count(node) || operands.empty()) continue;
    found.insert(id);
    has_product |= node.prim == Prim::kHeavy;
    for (const Node* operand : operands) ++seen[uses.id_of_value(*operand)];
  }
  return has_product ? found : std::set<int>();
}

// Each narrowed value becomes a matrix of the picked rows, in its old place among the others.
class Rewriter {
 public:
  Rewriter(const Node& picker, const Uses& uses, std::set<int> narrowed)
      : picker_(picker),
        uses_(uses),
        narrowed_(std::move(narrowed)),
        graph_(std::make_unique<ir::Graph>(picker.graph->shared_context())),
        copies_(picker.graph->size()) {}

  std::unique_ptr<ir::Graph> run() {
    for (const auto& node : picker_.graph->nodes()) {
      graph_->set_origin(node->origin);
      if (narrowed_.contains(node->id)) {
        rows_[node->id] = compute(*node);
      } else {
        copies_[node->id] = node.get() == &picker_ ? pick() : keep(*node);
      }
    }
    return std::move(graph_);
  }

 private:
  Shape matrix_for(const Node& node) const { return {row_count(picker_), node.shape.back()}; }

  // Gives the column that a view reads, in terms of `column`.
  static Expr column_of(const Node& view, Expr column) {
    Exprs index(view.rank(), column * 0);
    index.back() = column;
    return substitute(view.map.back(), sym::Role::kDim, index);
  }

  Term rows_of(const Node& node) {
    if (const auto found = rows_.find(uses_.id_of_value(node)); found != rows_.end())
      return found->second;
    const Exprs at = ir::dim_variables(graph_->context(), matrix_for(node));
    Exprs index = unflatten(at[0], leading(picker_.shape));
    index.push_back(at[0] * 0);
    const Expr row = substitute(row_at(*picker_.operands[0], picker_.map), sym::Role::kDim, index);
    Exprs map = unflatten(row, leading(node.shape));
    map.push_back(at[1]);
    return view(copies_[node.id], matrix_for(node), std::move(map));
  }

  Term compute(const Node& node) {
    if (node.prim == Prim::kHeavy) return multiply(node, rows_of(*row_operands(node)[0]));
    const Term first = rows_of(*node.operands[0]);
    if (node.prim == Prim::kCopy) return first;
    if (node.prim == Prim::kView) {
      const Exprs at = ir::dim_variables(graph_->context(), matrix_for(node));
      return view(first, matrix_for(node), {at[0], column_of(node, at[1])});
    }
    Node own = node;
    for (Value& operand : own.operands) operand = rows_of(*operand);
    own.shape = matrix_for(node);
    own.strides.reset();
    if (node.prim == Prim::kReduce) own.dims = {1};
    return graph_->adopt(std::move(own));
  }

  Value pick() {
    const Exprs at = ir::dim_variables(graph_->context(), picker_.shape);
    return view(rows_of(*picker_.operands[0]), picker_.shape,
                {row_at(picker_, at), picker_.map.back()});
  }

  static Factor stored(Term value) {
    return {value, tensor_argument(copy(value, contiguous_strides(value->shape), false))};
  }

  Term multiply(const Node& product, Term left) {
    std::vector<Factor> factors;
    for (const Role role : {Role::kAddend, Role::kLeft, Role::kRight}) {
      const Node* operand = operand_in_role(product, role);
      if (operand == nullptr) continue;
      const Node& call = *product.operands[0]->operands[0];
      const int position = std::ranges::find(product.roles, role, &ir::OperandRole::role)->position;
      if (role == Role::kLeft && left != nullptr) {
        factors.push_back(stored(left));
      } else if (copies_[call.operands[call.call->arguments[position].number]->id] == nullptr) {
        factors.push_back(stored(copies_[operand->id]));
      } else {
        factors.push_back(same_factor(product, role, [&](const Node& x) { return copies_[x.id]; }));
      }
    }
    return add_product(*graph_, product, factors);
  }

  // Leaves out what reads a narrowed value whole, which only a product's call can have needed.
  Value keep(const Node& node) {
    const auto is_left_out = [&](const Node* operand) { return copies_[operand->id] == nullptr; };
    if (narrowed_.contains(uses_.id_of_value(node))) return nullptr;
    if (std::ranges::any_of(node.operands, is_left_out)) {
      if (!is_plain_product(node) || uses_.count(node) == 0) return nullptr;
      const Value product = multiply(node, {});
      copies_[node.operands[0]->id] = product->operands[0];
      return product;
    }
    Node copy = node.duplicate();
    for (Value& operand : copy.operands) operand = copies_[operand->id];
    return graph_->adopt(std::move(copy));
  }

  const Node& picker_;
  const Uses& uses_;
  std::set<int> narrowed_;
  std::unique_ptr<ir::Graph> graph_;
  // These two are by the original's id.
  std::vector<Value> copies_;
  std::map<int, Value> rows_;
};

std::unique_ptr<ir::Graph> narrow_next(const ir::Graph& graph) {
  const Uses uses(graph);
  for (const auto& node : graph.nodes() | std::views::reverse) {
    if (uses.count(*node) == 0 || !picks_few_rows(*node)) continue;
    if (std::set<int> narrowed = find_narrowed(*node, uses); !narrowed.empty())
      return Rewriter(*node, uses, std::move(narrowed)).run();
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<ir::Graph> keep_used_rows(const ir::Graph& imported) {
  std::unique_ptr<ir::Graph> latest;
  for (int count = 0; count < kMostRewrites; ++count) {
    std::unique_ptr<ir::Graph> next = narrow_next(latest ? *latest : imported);
    if (!next) break;
    latest = std::move(next);
  }
  return latest;
}

}  // namespace kiln::select
