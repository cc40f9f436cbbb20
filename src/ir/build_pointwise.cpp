#include "base/error.h"
#include "ir/build.h"

namespace kiln::ir {

Node derived(Prim prim, const Node* like, std::vector<Value> operands) {
  return {.prim = prim,
          .dtype = like->dtype,
          .device = like->device,
          .shape = like->shape,
          .operands = std::move(operands)};
}

Term Operand::like(Term other) const {
  if (value_ != nullptr) return value_;
  Graph& graph = *other->graph;
  if (size_) return index_value(graph, other->dtype, other->device, size_);
  return constant(graph, other->dtype, other->device, Scalar::of_real(other->dtype, number_));
}

Term constant(Graph& graph, DType dtype, Device device, Scalar scalar, Shape shape) {
  return graph.add({.prim = Prim::kConstant,
                    .dtype = dtype,
                    .device = device,
                    .shape = std::move(shape),
                    .scalar = scalar});
}

Term index_value(Graph& graph, DType dtype, Device device, Expr expr, Shape shape) {
  if (const auto fixed = expr.constant()) {
    return constant(graph, dtype, device, Scalar::of_integer(dtype, *fixed), std::move(shape));
  }
  const bool is_narrow = dtype != DType::kI64 && expr->lo >= INT32_MIN && expr->hi <= INT32_MAX;
  return cast(graph.add({.prim = Prim::kIndex,
                         .dtype = is_narrow ? DType::kI32 : DType::kI64,
                         .device = device,
                         .shape = std::move(shape),
                         .expr = expr}),
              dtype);
}

Term positions(Term like, int dim, DType dtype) {
  const Expr position = context_of(like).index(sym::Role::kDim, dim, like->shape[dim]);
  return index_value(*like->graph, dtype, like->device, position, like->shape);
}

Term cast(Term x, DType dtype) {
  if (x->dtype == dtype) return x;
  if (dtype == DType::kF8E4M3 && x->graph->saturates_float8()) {
    const double largest = traits(dtype).format.largest;
    x = minimum(maximum(cast(x, DType::kF32), -largest), largest);
  }
  if (x->prim == Prim::kConstant && !is_float8(dtype)) {
    const Scalar converted = is_float(x->dtype) ? Scalar::of_real(dtype, x->scalar.real())
                                                : Scalar::of_integer(dtype, x->scalar.bits);
    return constant(*x->graph, dtype, x->device, converted, x->shape);
  }
  Node node = derived(Prim::kPointwise, x, {x});
  node.op = Op::kCast;
  node.dtype = dtype;
  return x->graph->add(std::move(node));
}

Term apply(Op op, std::initializer_list<Operand> operands) {
  Value typed = nullptr;
  Shape shape;
  for (const Operand& operand : operands) {
    if (operand.value() == nullptr) continue;
    shape = broadcast_shape(shape, operand.value()->shape);
    if (op != Op::kWhere || &operand != operands.begin()) typed = operand.value();
  }
  KILN_CHECK(typed != nullptr, traits(op).name, " of numbers alone has no type");
  if (!accepts(traits(op).domain, typed->dtype)) {
    throw Unsupported{cat("no ", traits(op).name, " on ", typed->dtype)};
  }
  Node node = derived(Prim::kPointwise, typed, {});
  for (const Operand& operand : operands) {
    node.operands.push_back(broadcast(operand.like(typed), shape));
  }
  node.op = op;
  node.shape = std::move(shape);
  if (traits(op).gives_bool) node.dtype = DType::kBool;
  if (op == Op::kFromBits) node.dtype = DType::kF64;
  return typed->graph->add(std::move(node));
}

}  // namespace kiln::ir
