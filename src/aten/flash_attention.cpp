#include "aten/flash_attention.h"

#include "aten/compose.h"

namespace kiln::aten {
namespace {

using Kind = Argument::Kind;

Argument real(const Args& a, double value) {
  return {.kind = Kind::kFloat, .expr = a.number(std::bit_cast<int64_t>(value))};
}

Argument flag(const Args& a, bool value) {
  return {.kind = Kind::kBool, .expr = a.number(value ? 1 : 0)};
}

// The library lays out a result as it finds the operand of the same shape.
TensorType like(Term x, const Argument& operand) {
  return library_result(x, x->shape, memory_order(operand.layout.value().strides));
}

std::vector<ir::Value> emit(const Args& a, Call call, const ResultTypes& types) {
  registry().describe(call);
  return a.importer().emit_call(std::move(call), types);
}

}  // namespace

std::vector<ir::Value> flash_attention(const Args& a, const Attention& own,
                                       std::span<const Argument> operands,
                                       const TensorType& log_sum) {
  return emit(a,
              {.name = "aten._scaled_dot_product_flash_attention.default",
               .arguments = {operands[0], operands[1], operands[2], real(a, 0),
                             flag(a, own.is_causal), flag(a, false), real(a, own.scale)}},
              {like(own.query, operands[0]), log_sum});
}

std::vector<ir::Value> flash_attention_backward(const Args& a, const Attention& own,
                                                std::vector<Argument> operands) {
  const ResultTypes types{like(own.query, operands[1]), like(own.key, operands[2]),
                          like(own.value, operands[3])};
  // Without dropout, any tensor serves as its seed and its offset.
  const Argument unread = operands.back();
  const auto length = [&](int dim) {
    return Argument{.kind = Kind::kInt, .expr = own.scores[dim]};
  };
  operands.insert(operands.end(), {Argument(), Argument(), length(2), length(3), real(a, 0),
                                   flag(a, own.is_causal), unread, unread, real(a, own.scale)});
  return emit(a,
              {.name = "aten._scaled_dot_product_flash_attention_backward.default",
               .arguments = std::move(operands)},
              types);
}

}  // namespace kiln::aten
