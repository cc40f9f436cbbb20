#include "targets/cuda/select/flash_attention.h"

namespace kiln::cuda {
namespace {

using select::Attention;
using select::ResultTypes;
using select::TensorType;

// The library lays out a result as it finds the operand of the same shape.
TensorType like(Term x, const Argument& operand) {
  return select::library_result(x, x->shape, memory_order(operand.layout.value().strides));
}

std::vector<ir::Value> emit(const HeavyOp& op, Call call, const ResultTypes& types) {
  aten::registry().describe(call);
  return op.call_library(std::move(call), types);
}

}  // namespace

std::vector<ir::Value> flash_attention(const HeavyOp& op, const Attention& own,
                                       std::span<const Argument> operands,
                                       const TensorType& log_sum) {
  return emit(op,
              {.name = "aten._scaled_dot_product_flash_attention.default",
               .arguments = {operands[0], operands[1], operands[2], op.real_argument(0),
                             op.flag_argument(own.is_causal), op.flag_argument(false),
                             op.real_argument(own.scale)}},
              {like(own.query, operands[0]), log_sum});
}

std::vector<ir::Value> flash_attention_backward(const HeavyOp& op, const Attention& own,
                                                std::vector<Argument> operands) {
  const ResultTypes types{like(own.query, operands[1]), like(own.key, operands[2]),
                          like(own.value, operands[3])};
  // Without dropout, any tensor serves as its seed and its offset.
  const Argument unread = operands.back();
  const auto length = [&](int dim) {
    return Argument{.kind = Argument::Kind::kInt, .expr = own.scores[dim]};
  };
  operands.insert(operands.end(),
                  {Argument(), Argument(), length(2), length(3), op.real_argument(0),
                   op.flag_argument(own.is_causal), unread, unread, op.real_argument(own.scale)});
  return emit(op,
              {.name = "aten._scaled_dot_product_flash_attention_backward.default",
               .arguments = std::move(operands)},
              types);
}

}  // namespace kiln::cuda
