#include "select/wide_products.h"

#include <algorithm>
#include <set>

#include "select/row_block.h"

namespace kiln::select {
namespace {

using ir::Node;
using ir::Prim;
using ir::Term;

// With fewer rows, a block's products would wait for the weight and for its gradient.
constexpr int64_t kLeastRows = 1024;
// Each block rounds the weight's gradient once more.
constexpr int64_t kMostBlocks = 16;
// Below this, the blocks' launches would cost more than the memory is worth.
constexpr int64_t kLeastBytesPerProcessor = 8 << 20;
// A transformer's hidden layers are narrower than so many times their input.
constexpr int64_t kLeastWidening = 4;
constexpr int64_t kRowAlignment = 8;

// Gives less than 2 for a node that should stay whole.
int64_t count_blocks(const Node& node, const TraitsByDevice& targets) {
  if (node.heavy != ir::Heavy::kMatrixProduct || node.rank() != 2) return 0;
  const int64_t rows = node.shape[0]->hint;
  const int64_t width = node.shape[1]->hint;
  const int64_t depth = operand_in_role(node, ir::Role::kLeft)->shape[1]->hint;
  const bool pays = width > kLeastWidening * depth && rows >= depth && node.shape[0]->lo > 0 &&
                    rows * width * bytes_of(node.dtype) >=
                        kLeastBytesPerProcessor * targets.at(node.device).processors;
  return pays ? std::min(rows / kLeastRows, kMostBlocks) : 0;
}

class Rewriter {
 public:
  explicit Rewriter(const Node& product)
      : uses_(find_wide_uses(product)),
        original_(*product.graph),
        graph_(std::make_unique<ir::Graph>(original_.shared_context())),
        copies_(original_.size()),
        results_(original_.size()) {}

  std::unique_ptr<ir::Graph> run(int64_t blocks) {
    const auto is_early = [&](const Node& node) {
      return node.id < uses_.anchor && !uses_.follows[node.id];
    };
    for (const auto& node : original_.nodes()) {
      if (is_early(*node)) add(*node);
    }
    add_blocks(blocks);
    for (const auto& node : original_.nodes()) {
      if (!is_early(*node) && copies_[node->id] == nullptr) add(*node);
    }
    return std::move(graph_);
  }

 private:
  void add_blocks(int64_t count) {
    const Expr rows = uses_.product->shape[0];
    const Expr length = sym::ceil_div(rows, count * kRowAlignment) * kRowAlignment;
    EarlyValues early(uses_, *graph_, copies_);
    std::vector<std::vector<Term>> parts(uses_.exits.size());
    for (int64_t number = 0; number < count; ++number) {
      RowBlock block(early, length * number, length);
      for (size_t k = 0; k < parts.size(); ++k) {
        const Node& exit = *uses_.exits[k];
        if (number > 0 && block.is_total(exit)) {
          parts[k][0] = block.build(exit, parts[k][0]);
        } else {
          parts[k].push_back(block.build(exit, {}));
        }
      }
      if (!block.reduces_rows()) throw ir::Unsupported{"it is no loss"};
    }
    for (size_t k = 0; k < parts.size(); ++k) {
      const Node& exit = *uses_.exits[k];
      graph_->set_origin(exit.origin);
      const Term all = parts[k].size() == 1
                           ? parts[k][0]
                           : slice(concat(parts[k], 0), 0, rows.context().constant(0), rows);
      results_[exit.id] = reshape(all, exit.shape);
    }
  }

  // Leaves out the wide values, and what reads them only for other wide values.
  void add(const Node& node) {
    if (results_[node.id] != nullptr) return add_exit(node);
    const auto is_left_out = [&](const Node* operand) { return copies_[operand->id] == nullptr; };
    if (node.id == uses_.product->operands[0]->operands[0]->id || uses_.is_wide(node) ||
        std::ranges::any_of(node.operands, is_left_out))
      return;
    Node copy = node.duplicate();
    for (ir::Value& operand : copy.operands) operand = copies_[operand->id];
    copies_[node.id] = graph_->adopt(std::move(copy));
  }

  void add_exit(const Node& exit) {
    Term value = results_[exit.id];
    graph_->set_origin(exit.origin);
    if (uses_.is_scaled(exit)) {
      const ir::Value scale = copies_[uses_.scale->id];
      if (scale == nullptr) throw ir::Unsupported{"the scale needs a wide value"};
      // The gradient of an ignored row is zero whatever the scale is.
      const Term x = widen(value);
      value = cast(where(eq(x, 0), x, x * reshape(cast(scale, x->dtype), {})), exit.dtype);
    }
    copies_[exit.id] = value;
    if (exit.prim == Prim::kHeavy) copies_[exit.operands[0]->id] = value;
  }

  WideUses uses_;
  const ir::Graph& original_;
  std::unique_ptr<ir::Graph> graph_;
  // These two are by the original's id. The second has each exit for a scale of one.
  std::vector<ir::Value> copies_;
  std::vector<ir::Value> results_;
};

// Gives null once no product is left to split.
std::unique_ptr<ir::Graph> split_next(const ir::Graph& graph, const TraitsByDevice& targets,
                                      std::set<int>& tried_sites) {
  for (const auto& node : graph.nodes()) {
    const int64_t blocks = count_blocks(*node, targets);
    if (blocks < 2 || !tried_sites.insert(node->origin.site).second) continue;
    try {
      return Rewriter(*node).run(blocks);
    } catch (const ir::Unsupported&) {
      continue;
    }
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<ir::Graph> split_wide_products(const ir::Graph& imported,
                                               const TraitsByDevice& targets) {
  std::set<int> tried_sites;
  std::unique_ptr<ir::Graph> latest;
  while (auto next = split_next(latest ? *latest : imported, targets, tried_sites))
    latest = std::move(next);
  return latest;
}

}  // namespace kiln::select
