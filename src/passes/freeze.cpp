// A stable input that the graph does not write is taken for a constant.
#include <algorithm>
#include <ranges>

#include "base/digest.h"
#include "ir/build.h"
#include "passes/passes.h"
#include "passes/split.h"

namespace kiln::passes {
namespace {

using ir::Node;
using ir::Prim;
using ir::Value;

// A folded value may be this large, or as large as twice what it is made from.
constexpr int64_t kSmallBytes = 1 << 20;

bool has_fixed_sizes(const Node& node) {
  const auto is_fixed = [](Expr e) { return !e || !e.uses(sym::Role::kSize); };
  for (const Exprs& some :
       {node.shape, node.map, node.conditions, node.bounds, node.strides.value_or(Exprs())}) {
    if (!std::ranges::all_of(some, is_fixed)) return false;
  }
  return is_fixed(node.expr);
}

// By id: the values whose memory something writes to, or may.
std::vector<bool> find_written(const ir::Graph& graph) {
  std::vector<bool> is_written(graph.size());
  for (const auto& node : graph.nodes()) {
    const bool writes_first = node->prim == Prim::kWrite || node->prim == Prim::kScatter;
    for (const Node* operand : node->operands) {
      if ((node->call && node->call->mutates) || (writes_first && operand == node->operands[0]))
        is_written[operand->id] = true;
    }
  }
  return is_written;
}

std::vector<bool> find_constants(const ir::Graph& graph) {
  const std::vector<bool> is_written = find_written(graph);
  std::vector<bool> is_constant(graph.size());
  for (const auto& node : graph.nodes()) {
    const bool is_pure =
        node->prim == Prim::kInput ? node->stable : !node->call && node->prim != Prim::kEmpty;
    is_constant[node->id] = is_pure && !is_written[node->id] && node->dtype != DType::kOpaque &&
                            has_fixed_sizes(*node) &&
                            std::ranges::all_of(node->operands, [&](Value operand) {
                              return is_constant[operand->id];
                            });
  }
  return is_constant;
}

// By id: the constants that the rest reads, or else those that it makes them from at no cost.
std::vector<bool> choose_folded(const ir::Graph& graph, const TraitsByDevice& targets) {
  const std::vector<Decoded> decoded = find_decoded(graph, targets);
  const std::vector<bool> is_constant = find_constants(graph);
  std::vector<int64_t> largest_source(graph.size());
  for (const auto& node : graph.nodes()) {
    int64_t& largest = largest_source[node->id] = node->prim == Prim::kInput ? bytes(*node) : 0;
    for (const Node* operand : node->operands)
      largest = std::max(largest, largest_source[operand->id]);
  }
  std::vector<bool> is_needed(graph.size());
  std::vector<bool> is_handed_out(graph.size());
  std::vector<bool> is_folded(graph.size());
  for (const auto& node : graph.nodes() | std::views::reverse) {
    if (is_constant[node->id] && !is_needed[node->id]) continue;
    const bool is_free = node->operands.empty() || ir::factor_behind(node.get()) != node.get() ||
                         decoded[node->id] == Decoded::kStep;
    is_folded[node->id] = is_constant[node->id] && !is_free && !is_handed_out[node->id] &&
                          bytes(*node) <= std::max(kSmallBytes, 2 * largest_source[node->id]);
    if (is_folded[node->id]) continue;
    for (const Node* operand : node->operands) {
      is_needed[operand->id] = true;
      // The caller, or an op, may keep such a one and change it.
      if (node->call && !node->call->borrows) is_handed_out[operand->id] = true;
    }
  }
  return is_folded;
}

// The nodes that `is_needed` marks, and what they need in turn. Those in `given` become inputs.
Part extract(const ir::Graph& graph, std::vector<bool> is_needed, const std::vector<bool>& given,
             std::vector<Value>& copies) {
  for (const auto& node : graph.nodes() | std::views::reverse) {
    if (!is_needed[node->id] || given[node->id]) continue;
    for (const Node* operand : node->operands) is_needed[operand->id] = true;
  }
  Part part{std::make_unique<ir::Graph>(graph.shared_context())};
  int given_count = 0;
  for (const auto& node : graph.nodes()) {
    const int position = given[node->id] ? given_count++ : -1;
    if (!is_needed[node->id]) continue;
    Node copy = node->duplicate();
    if (position >= 0)
      copy = {.prim = Prim::kInput,
              .dtype = copy.dtype,
              .device = copy.device,
              .shape = copy.shape,
              .stable = true,
              .strides = copy.strides};
    if (copy.prim == Prim::kInput) {
      copy.number = static_cast<int>(part.sources.size());
      part.sources.push_back(position >= 0 ? ~position : node->number);
    }
    for (Value& operand : copy.operands) operand = copies[operand->id];
    copies[node->id] = part.graph->adopt(std::move(copy));
  }
  return part;
}

std::unique_ptr<ir::Graph> duplicate(const ir::Graph& graph) {
  std::vector<Value> copies(graph.size());
  return extract(graph, std::vector(graph.size(), true), std::vector(graph.size(), false), copies)
      .graph;
}

// By id: a digest that is equal for constants that are made in the same way from the same weights.
std::vector<std::string> identify_constants(const ir::Graph& graph, std::span<const int> weights) {
  const std::vector<bool> is_constant = find_constants(graph);
  std::vector<std::string> digests(graph.size());
  for (const auto& node : graph.nodes()) {
    if (!is_constant[node->id]) continue;
    Node alone = node->duplicate();
    alone.id = 0;
    alone.origin = {};
    if (alone.prim == Prim::kInput) alone.number = weights[alone.number];
    std::string operands;
    for (const Node* operand : std::exchange(alone.operands, {})) operands += digests[operand->id];
    digests[node->id] = digest(print(alone) + operands);
  }
  return digests;
}

}  // namespace

std::optional<Frozen> freeze(const ir::Graph& part, std::span<const int> weights,
                             FoldedValues& folded, const TraitsByDevice& targets) {
  // Packing pays only if it is folded, so the part itself stays as it is.
  const std::unique_ptr<ir::Graph> packed = duplicate(part);
  ir::Graph& graph = *packed;
  pack_weights(graph, find_constants(graph), targets);
  const std::vector<bool> is_folded = choose_folded(graph, targets);
  if (std::ranges::count(is_folded, true) == 0) return std::nullopt;
  assign_layouts(graph, is_folded);
  const std::vector<std::string> digests = identify_constants(graph, weights);
  std::vector<int> numbers;
  std::vector<bool> is_new(graph.size());
  for (size_t id = 0; id < graph.size(); ++id) {
    if (!is_folded[id]) continue;
    const auto [entry, is_added] = folded.numbers.try_emplace(digests[id], folded.numbers.size());
    numbers.push_back(entry->second);
    is_new[id] = is_added;
  }
  std::vector<Value> copies(graph.size());
  Part folding = extract(graph, is_new, std::vector<bool>(graph.size()), copies);
  Node end{.prim = Prim::kReturn, .call = std::make_shared<Call>()};
  for (const auto& node : graph.nodes()) {
    if (!is_new[node->id]) continue;
    end.call->arguments.push_back(
        {.kind = Argument::Kind::kTensor, .number = static_cast<int>(end.operands.size())});
    end.operands.push_back(copies[node->id]);
  }
  folding.graph->add(std::move(end));

  std::vector<bool> is_left = find_constants(graph);
  is_left.flip();
  Part rest = extract(graph, std::move(is_left), is_folded, copies);
  for (int& source : rest.sources) source = source < 0 ? ~numbers[~source] : source;
  return Frozen{std::move(folding), std::move(rest)};
}

}  // namespace kiln::passes
