// Where no fused kernel applies, PyTorch widens 16-bit attention and spells it out in float32. TF32
// holds its queries, keys and values exactly, and its weights as finely as the fused kernels do.
#include <ranges>

#include "targets/cuda/attention/call.h"
#include "targets/cuda/select/select.h"

namespace kiln::cuda {
namespace {

using ir::Node;
using ir::Op;
using ir::Prim;

// This is a position among builtin::kProduct's arguments.
constexpr size_t kAllowsTf32 = 6;

bool only_moves(const Node& node) { return node.prim == Prim::kCopy || node.is_plain_view(); }

bool is_widened(const Node& node) {
  return node.applies(Op::kCast) && is_half(node.operands[0]->dtype);
}

// Tensor cores truncate as they add, which shows only in long sums.
bool multiplies_heads(const Node& product) {
  const Argument& left = product.call->arguments[0];
  const Shape& sizes = left.layout ? left.layout->sizes : product.operands[left.number]->shape;
  return sizes.size() == 3 && sizes.back()->hi <= kWidestHead;
}

}  // namespace

std::vector<bool> find_seen_whole(const ir::Graph& graph) {
  std::vector<bool> is_seen_whole(graph.size());
  for (const auto& node : graph.nodes() | std::views::reverse) {
    const bool narrows = node->applies(Op::kCast) && is_half(node->dtype);
    const bool scales = node->applies(Op::kMul) && node->operands[1]->prim == Prim::kConstant;
    const bool passes_on = only_moves(*node) || scales || node->prim == Prim::kResult;
    if (narrows || (passes_on && !is_seen_whole[node->id])) continue;
    for (const Node* operand : node->operands) is_seen_whole[operand->id] = true;
  }
  return is_seen_whole;
}

void speed_up_spelled_attention(ir::Graph& graph) {
  std::vector<bool> is_seen_whole;
  for (const auto& node : graph.nodes()) {
    if (!node->call || node->call->name != builtin::kProduct) continue;
    std::vector<Argument>& arguments = node->call->arguments;
    const Node* narrow = ir::unmoved_source(node->operands[arguments[0].number]);
    const Node* other = ir::unmoved_source(node->operands[arguments[1].number]);
    if (!is_widened(*narrow)) std::swap(narrow, other);
    if (narrow->dtype != DType::kF32 || !is_widened(*narrow)) continue;
    if (is_seen_whole.empty()) is_seen_whole = find_seen_whole(graph);
    if (is_widened(*other) ? multiplies_heads(*node)
                           : other->weighs_attention && !is_seen_whole[node->id])
      arguments[kAllowsTf32].expr = graph.context().constant(1);
  }
}

}  // namespace kiln::cuda
