#include "aten/tensor_type.h"

namespace kiln::aten {
namespace {

using ir::Node;
using ir::Prim;
using ir::Term;
using ir::Unsupported;

Shape without_ones(Shape shape) {
  std::erase_if(shape, [](Expr size) { return size.is(1); });
  return shape;
}

}  // namespace

Node external(Prim prim, const TensorType& type, int number) {
  const Expr offset = type.layout.offset;
  // A symbolic offset goes by the example; the runtime copies a tensor that breaks the pattern.
  return {.prim = prim,
          .dtype = type.dtype,
          .device = type.device,
          .shape = type.layout.sizes,
          .expr = type.number,
          .number = number,
          .unaligned = offset && offset->hint * bytes_of(type.dtype) % 16 != 0,
          .strides = type.layout.strides};
}

std::vector<ir::Value> add_call_node(ir::Graph& graph, Call call, const ResultTypes& results) {
  Node node{.prim = call.name.empty() ? Prim::kReturn : Prim::kCall};
  for_each_leaf(call.arguments, [&](Argument& argument) {
    if (argument.kind != Argument::Kind::kTensor) return;
    node.operands.push_back(graph.nodes()[argument.number].get());
    argument.number = static_cast<int>(node.operands.size()) - 1;
  });
  node.call = std::make_shared<Call>(std::move(call));
  const ir::Value made = graph.add(std::move(node));
  std::vector<ir::Value> values(results.size());
  for (int k = 0; k < std::ssize(results); ++k) {
    const auto& type = results[k];
    if (!type) continue;
    Node result = external(Prim::kResult, *type, k);
    result.operands = {made};
    values[k] = graph.add(std::move(result));
  }
  return values;
}

Term conform(Term value, const TensorType& type) {
  if (without_ones(value->shape) != without_ones(type.layout.sizes)) {
    throw Unsupported{
        cat("is [", join(value->shape), "] the shape [", join(type.layout.sizes), ']')};
  }
  if (value->device != type.device) throw Unsupported{"the result is on another device"};
  return ir::reshape(ir::cast(value, type.dtype), type.layout.sizes);
}

}  // namespace kiln::aten
