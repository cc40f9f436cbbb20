// Cuts a backward pass into stages, so that its first gradients can be sent while it goes on.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "ir/build.h"
#include "passes/passes.h"
#include "passes/split.h"

namespace kiln::passes {
namespace {

using ir::Node;
using ir::Prim;
using ir::Value;

// Each stage costs a call from autograd, and its own CUDA graph.
constexpr int64_t kMostLaterStages = 8;
// DistributedDataParallel keeps its first bucket this small, to start early.
constexpr int64_t kFirstBucketBytes = 1 << 20;

// By id: the last node that must have run before that value takes only cheap work.
std::vector<int> find_readiness(const ir::Graph& graph) {
  std::vector<int> ready(graph.size());
  for (const auto& node : graph.nodes()) {
    const bool is_cheap = node->prim == Prim::kPointwise || node->prim == Prim::kView ||
                          node->prim == Prim::kCopy || node->operands.empty();
    int& own = ready[node->id] = is_cheap ? 0 : node->id;
    for (const Node* operand : node->operands) own = std::max(own, ready[operand->id]);
  }
  return ready;
}

// Gives the positions of the results that are ready first and fill a bucket, unless that takes all.
std::vector<int> first_bucket(const ir::Graph& graph, const std::vector<int>& ready,
                              int64_t bucket_bytes) {
  const std::vector<Value>& results = graph.nodes().back()->operands;
  const auto readiness = [&](int position) { return ready[results[position]->id]; };
  std::vector<int> order(results.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, readiness);
  int64_t filled = 0;
  for (size_t count = 1; count < order.size(); ++count) {
    filled += bytes(*results[order[count - 1]]);
    if (filled < bucket_bytes || readiness(order[count]) == readiness(order[count - 1])) continue;
    order.resize(count);
    return order;
  }
  return {};
}

// By id: the products that are larger than their factors, and what is made from them. If such a
// gradient is not complete, as a tied embedding's is not, keeping the factors is the cheaper wait.
std::vector<bool> find_bulky(const ir::Graph& graph, const std::vector<bool>& is_needed) {
  std::vector<bool> is_bulky(graph.size());
  for (const auto& node : graph.nodes()) {
    const auto factor = [&](int k) { return bytes(*ir::factor_behind(node->operands[k])); };
    const bool grows = node->prim == Prim::kProduct && bytes(*node) > factor(0) + factor(1);
    is_bulky[node->id] =
        !is_needed[node->id] && !node->call &&
        (grows || std::ranges::any_of(node->operands, [&](Value x) { return is_bulky[x->id]; }));
  }
  return is_bulky;
}

void add_operands(const ir::Graph& graph, std::vector<bool>& is_first) {
  for (const auto& node : graph.nodes() | std::views::reverse) {
    if (!is_first[node->id]) continue;
    for (const Node* operand : node->operands) is_first[operand->id] = true;
  }
}

// By id: what the results at these positions need, and the rest that comes before their last heavy
// node, unless it is bulky.
std::vector<bool> find_first_phase(const ir::Graph& graph, const std::vector<int>& ready,
                                   const std::vector<int>& positions) {
  std::vector<bool> is_first(graph.size());
  int last = 0;
  for (const int position : positions) {
    const Node* result = graph.nodes().back()->operands[position];
    is_first[result->id] = true;
    last = std::max(last, ready[result->id]);
  }
  add_operands(graph, is_first);
  const std::vector<bool> is_bulky = find_bulky(graph, is_first);
  for (const auto& node : graph.nodes()) {
    const Node& call = node->prim == Prim::kResult ? *node->operands[0] : *node;
    if ((call.id <= last && !is_bulky[node->id]) || (node->prim == Prim::kInput && node->expr))
      is_first[node->id] = true;
  }
  add_operands(graph, is_first);
  return is_first;
}

// Builds a joint graph with the same inputs, whose first phase returns only some of the results.
class TwoPhases {
 public:
  explicit TwoPhases(const ir::Graph& graph)
      : graph_(graph), joint_(graph.shared_context()), copies_(graph.size()) {}

  ir::Graph& build(const std::vector<bool>& is_first, const std::vector<int>& early,
                   const std::vector<int>& late) {
    add_nodes(is_first, true);
    Node end = return_of(early);
    end.dims.resize(early.size());
    std::iota(end.dims.begin(), end.dims.end(), 0);
    for (const auto& node : joint_.nodes()) {
      if (node->is_external() && node->expr) end.parameters.push_back(node->expr);
    }
    joint_.add(std::move(end));
    add_nodes(is_first, false);
    joint_.add(return_of(late));
    return joint_;
  }

 private:
  void add_nodes(const std::vector<bool>& is_first, bool wanted) {
    for (const auto& node : graph_.nodes()) {
      if (is_first[node->id] != wanted || node->prim == Prim::kReturn) continue;
      Node copy = node->duplicate();
      for (Value& operand : copy.operands) operand = copies_[operand->id];
      joint_.set_origin(std::exchange(copy.origin, {}));
      // A scatter works in its base's memory, which must be its own stage's.
      if (node->prim == Prim::kScatter && is_first[node->operands[0]->id] != wanted)
        copy.operands[0] = ir::copy(copy.operands[0], copy.operands[0]->strides, true);
      copies_[node->id] = joint_.add(std::move(copy));
    }
    joint_.set_origin({});
  }

  Node return_of(const std::vector<int>& positions) const {
    const Node& whole = *graph_.nodes().back();
    Node end{.prim = Prim::kReturn, .call = std::make_shared<Call>()};
    for (const int position : positions) {
      Argument result = whole.call->arguments[position];
      const Node* operand = whole.operands[result.number];
      result.number = static_cast<int>(end.operands.size());
      end.operands.push_back(copies_[operand->id]);
      end.call->arguments.push_back(std::move(result));
    }
    return end;
  }

  const ir::Graph& graph_;
  ir::Graph joint_;
  std::vector<Value> copies_;
};

}  // namespace

std::vector<Part> cut_into_stages(Part whole, int saved_count, int64_t bucket_bytes,
                                  const TraitsByDevice& targets) {
  int64_t total = 0;
  for (const Node* result : whole.graph->nodes().back()->operands) total += bytes(*result);
  std::vector<Part> stages;
  for (int64_t wanted = std::min(bucket_bytes, kFirstBucketBytes);;
       wanted = std::max(bucket_bytes, total / kMostLaterStages)) {
    const std::vector<int> ready = find_readiness(*whole.graph);
    const std::vector<int> early = first_bucket(*whole.graph, ready, wanted);
    if (early.empty()) break;
    std::vector<int> late(whole.results.size());
    std::iota(late.begin(), late.end(), 0);
    std::erase_if(late, [&](int position) { return std::ranges::count(early, position) != 0; });

    TwoPhases phases(*whole.graph);
    Split two =
        split(phases.build(find_first_phase(*whole.graph, ready, early), early, late), targets);
    for (const bool is_early : {true, false}) {
      Part& part = two.parts[is_early ? 0 : 1];
      for (int& source : part.sources)
        source = source >= 0 ? whole.sources[source] : ~(saved_count + ~source);
      part.pass = whole.pass;
      part.results = is_early ? early : late;
      for (int& position : part.results) position = whole.results[position];
    }
    saved_count += two.saved_count;
    stages.push_back(std::move(two.parts[0]));
    whole = std::move(two.parts[1]);
  }
  stages.push_back(std::move(whole));
  return stages;
}

}  // namespace kiln::passes
