// Makes an expression over sizes again, from other operands or in another context.
#pragma once

#include "sym/expr.h"

namespace kiln::sym {

// The same operation in `context`, on the operands that `operand` gives.
template <typename Operand>
Expr rebuild(Expr e, Context& context, const Operand& operand) {
  switch (e->kind) {
    case Kind::kFloorDiv:
      return operand(e->operand(0)) / operand(e->operand(1));
    case Kind::kMod:
      return operand(e->operand(0)) % operand(e->operand(1));
    case Kind::kMin:
      return min(operand(e->operand(0)), operand(e->operand(1)));
    case Kind::kMax:
      return max(operand(e->operand(0)), operand(e->operand(1)));
    default:
      const bool is_product = e->kind == Kind::kProduct;
      Expr total = context.constant(is_product ? 1 : e->value);
      for (const auto& [factor, term] : e->terms)
        total = is_product ? total * operand(term) : total + operand(term) * factor;
      return total;
  }
}

// With symbols[k] for symbol k.
inline Expr transplant(Expr e, Context& context, const Exprs& symbols) {
  if (e->kind == Kind::kVar) return symbols[e->value];
  return rebuild(e, context, [&](Expr part) { return transplant(part, context, symbols); });
}

}  // namespace kiln::sym
