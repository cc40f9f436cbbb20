// A constant operand of a product is laid out as the panels that its kernel would otherwise pack on
// each call: [batch, panels, depth, a panel's rows].
#include <algorithm>
#include <unordered_map>

#include "ir/build.h"
#include "ir/decoding.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

using ir::Node;
using ir::Prim;
using ir::Value;

// By id of a factor: how many of its elements are read by what is not constant. A weight that is
// read twice over, as a tied embedding is, would have to be kept in both forms.
std::vector<int64_t> count_reads(const ir::Graph& graph, const std::vector<bool>& is_constant) {
  std::vector<int64_t> reads(graph.size());
  std::vector<bool> is_counted(graph.size());
  for (const auto& node : graph.nodes()) {
    for (const Node* operand : node->operands) {
      // A fresh copy is made on each call, from the weight as it lies.
      if ((is_constant[node->id] && !node->fresh) || !is_constant[operand->id] ||
          is_counted[operand->id])
        continue;
      is_counted[operand->id] = true;
      reads[ir::factor_behind(operand)->id] += element_count(operand)->hint;
    }
  }
  return reads;
}

// The operand as a view of its panels, or as it is where those would not pay.
Value in_panels(Value operand, const Node& other, const std::vector<int>& summed, int64_t width) {
  std::vector<int> batch;
  std::vector<int> rows;
  for (int dim = 0; dim < operand->rank(); ++dim) {
    if (operand->shape[dim].is(1) || std::ranges::count(summed, dim) != 0) continue;
    (other.shape[dim].is(1) ? rows : batch).push_back(dim);
  }
  if (rows.size() != 1 || !sym::is_multiple(operand->shape[rows[0]], width)) return operand;
  // A smaller operand that fills its own panels is cheap to pack on each call, and the constant is
  // then broadcast from where it lies, in strips that threads can share out more evenly.
  Expr other_rows = context_of(operand).constant(1);
  for (int dim = 0; dim < other.rank(); ++dim) {
    if (operand->shape[dim].is(1)) other_rows = other_rows * other.shape[dim];
  }
  if (sym::is_multiple(other_rows, width) && sym::is_less(other_rows, operand->shape[rows[0]]))
    return operand;

  sym::Context& context = context_of(operand);
  const Exprs index = ir::dim_variables(context, operand->shape);
  std::vector<int> order = std::move(batch);
  const size_t panels = order.size();
  order.push_back(rows[0]);
  order.insert(order.end(), summed.begin(), summed.end());
  Shape shape;
  Exprs place;
  for (const int dim : order) {
    shape.push_back(operand->shape[dim]);
    place.push_back(index[dim]);
  }
  shape.push_back(context.constant(width));
  place.push_back(place[panels] % width);
  shape[panels] = shape[panels] / width;
  place[panels] = place[panels] / width;

  const Exprs packed_index = ir::dim_variables(context, shape);
  Exprs source(operand->rank(), context.constant(0));
  for (size_t k = 0; k < order.size(); ++k) source[order[k]] = packed_index[k];
  source[rows[0]] = source[rows[0]] * width + packed_index.back();
  const ir::Term packed =
      ir::copy(ir::view(operand, shape, std::move(source)), contiguous_strides(shape), false);
  return ir::view(packed, operand->shape, std::move(place));
}

}  // namespace

void pack_weights(ir::Graph& graph, const std::vector<bool>& is_constant,
                  const TraitsByDevice& targets) {
  const std::vector<int64_t> reads = count_reads(graph, is_constant);
  std::vector<std::unique_ptr<Node>> nodes = graph.take_nodes();
  // Decided first, since putting nodes back renumbers them.
  std::unordered_map<Value, Value> packed;
  for (const auto& node : nodes) {
    if (node->prim != Prim::kProduct || is_constant[node->id] ||
        targets.at(node->device).panel_width == 0)
      continue;
    for (const Value operand : node->operands) {
      const Node* factor = ir::factor_behind(operand);
      if (is_constant[operand->id] && factor->dtype == DType::kF32 && !ir::find_decoding(operand) &&
          reads[factor->id] <= element_count(factor)->hint)
        packed[operand] = nullptr;
    }
  }
  for (auto& node : nodes) {
    for (size_t k = 0; node->prim == Prim::kProduct && k < 2; ++k) {
      const auto found = packed.find(node->operands[k]);
      if (found == packed.end()) continue;
      graph.set_origin(node->origin);
      if (found->second == nullptr)
        found->second = in_panels(found->first, *node->operands[1 - k], node->dims,
                                  targets.at(node->device).panel_width);
      node->operands[k] = found->second;
    }
    graph.put_back(std::move(node));
  }
}

}  // namespace kiln::passes
