#include "select/imported_product.h"

#include <algorithm>

#include "aten/tensor_type.h"

namespace kiln::select {

using ir::Node;
using ir::Prim;
using ir::Role;
using ir::Term;

Argument tensor_argument(ir::Value memory) {
  return {.kind = Argument::Kind::kTensor, .number = memory->id};
}

bool is_plain_product(const Node& node) {
  if (node.prim != Prim::kHeavy || node.heavy != ir::Heavy::kMatrixProduct || node.rank() != 2)
    return false;
  const auto is_one = [&](Role role) {
    const Node* number = operand_in_role(node, role);
    return number->prim == Prim::kConstant && number->scalar.real() == 1;
  };
  const Node* addend = operand_in_role(node, Role::kAddend);
  return addend == nullptr || (addend->rank() <= 1 && is_one(Role::kAlpha) && is_one(Role::kBeta));
}

Factor same_factor(const Node& heavy, Role role, const std::function<Term(const Node&)>& find) {
  const Node& call = *heavy.operands[0]->operands[0];
  const auto own = std::ranges::find(heavy.roles, role, &ir::OperandRole::role);
  Argument argument = call.call->arguments[own->position];
  argument.number = find(*call.operands[argument.number])->id;
  return {find(*operand_in_role(heavy, role)), std::move(argument)};
}

Term add_product(ir::Graph& graph, const Node& like, const std::vector<Factor>& factors) {
  graph.set_origin(like.origin);
  const bool adds = factors.size() == 3;
  Node heavy{.prim = Prim::kHeavy,
             .dtype = like.dtype,
             .device = like.device,
             .shape = {factors.end()[-2].value->shape[0], factors.back().value->shape[1]},
             .heavy = ir::Heavy::kMatrixProduct,
             .allows_tf32 = like.allows_tf32};
  Call call{.name = adds ? "aten.addmm.default" : "aten.mm.default", .borrows = true};
  const auto add_operand = [&](Role role, Term value, Argument argument) {
    heavy.roles.push_back({role, static_cast<int>(call.arguments.size())});
    heavy.operands.push_back(value);
    call.arguments.push_back(std::move(argument));
  };
  if (adds) add_operand(Role::kAddend, factors[0].value, factors[0].argument);
  add_operand(Role::kLeft, factors.end()[-2].value, factors.end()[-2].argument);
  add_operand(Role::kRight, factors.back().value, factors.back().argument);
  for (const Role role : adds ? std::vector{Role::kBeta, Role::kAlpha} : std::vector<Role>()) {
    add_operand(role,
                ir::constant(graph, DType::kF64, like.device, ir::Scalar::of_real(DType::kF64, 1)),
                {.kind = Argument::Kind::kInt, .expr = graph.context().constant(1)});
  }
  const Layout layout{heavy.shape, contiguous_strides(heavy.shape), graph.context().constant(0)};
  heavy.operands.insert(
      heavy.operands.begin(),
      aten::add_call_node(graph, std::move(call), {{{like.dtype, like.device, layout}}})[0]);
  return graph.add(std::move(heavy));
}

}  // namespace kiln::select
