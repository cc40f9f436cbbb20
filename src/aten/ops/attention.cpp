// Fused attention is a kernel of Kiln's own on a CPU, and goes to PyTorch's libraries on a GPU.
#include "ir/attention.h"

#include <cmath>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

// With a layout whose last stride is 1, unless it is the log-sum-exp.
Argument heads(const Args& a, size_t i) {
  const Term x = a.tensor(i);
  const Layout& layout = a.importer().layout(a.at(i).number);
  Argument operand = x->dtype == DType::kF32 && (layout.strides.back().is(1) || x->rank() == 3)
                         ? a.importer().in_memory(a.at(i).number, false)
                         : library_operand(widen(x), contiguous_strides(x->shape));
  const ir::Node& node = *a.importer().graph().nodes()[operand.number];
  if (!operand.layout) operand.layout = {node.shape, node.strides.value(), a.number(0)};
  return operand;
}

Argument mask(const Args& a, size_t i, const Shape& scores) {
  if (!a.has(i)) return {};
  const Term x = a.tensor(i);
  if (math_type(x->dtype) != DType::kF32 || (x->rank() != 2 && x->rank() != 4) ||
      x->shape.back() != scores.back() || ir::broadcast_shape(scores, x->shape) != scores)
    throw Unsupported{"its mask has an unusual type or shape"};
  Argument operand = heads(a, i);
  Layout& layout = operand.layout.value();
  Exprs strides(scores.size(), a.number(0));
  for (int dim = -x->rank(); dim < 0; ++dim) {
    if (!x->shape.end()[dim].is(1)) strides.end()[dim] = layout.strides.end()[dim];
  }
  layout = {scores, strides, layout.offset};
  return operand;
}

// `first` is the position of the query, and `options` that of the dropout probability.
Call describe(const Args& a, std::string_view name, size_t first, size_t options) {
  const Shape& query = a.tensor(first)->shape;
  const Shape& key = a.tensor(first + 1)->shape;
  const int64_t width = query.back().constant().value_or(0);
  if (!a.multiplies_itself() || !a.equals(options, 0))
    throw Unsupported{"PyTorch's library serves this type, or dropout"};
  if (width < 1 || width > ir::attention::kWidestHead || key != a.tensor(first + 2)->shape ||
      key[0] != query[0] || !sym::exact_div(query[1], key[1]) || key[1].is(0))
    throw Unsupported{"its heads are too wide, or of unusual shapes"};
  const double scale =
      a.has(options + 3) ? a.real(options + 3) : 1 / std::sqrt(static_cast<double>(width));
  return {
      .name = std::string(name),
      .arguments = {heads(a, first),
                    heads(a, first + 1),
                    heads(a, first + 2),
                    mask(a, options + 2, {query[0], query[1], query[2], key[2]}),
                    {.kind = Argument::Kind::kFloat,
                     .expr = a.number(std::bit_cast<int64_t>(scale))},
                    {.kind = Argument::Kind::kBool, .expr = a.number(a.flag(options + 1) ? 1 : 0)}},
      .borrows = true,
      .writes_out = true};
}

// As eager lays them out, if that has the last stride 1.
Results emit(const Args& a, Call call) {
  ResultTypes types;
  for (size_t k = 0; k < a.result_count(); ++k) {
    TensorType type = a.result(k);
    type.dtype = DType::kF32;
    if (type.layout.sizes.size() == 4 && !type.layout.strides.back().is(1))
      type.layout.strides = contiguous_strides(type.layout.sizes);
    types.emplace_back(std::move(type));
  }
  const std::vector<ir::Value> values = a.importer().emit_call(std::move(call), types);
  return {values.begin(), values.end()};
}

Results backward(const Args& a) {
  Call call = describe(a, ir::attention::kBackward, 1, 6);
  call.arguments.insert(call.arguments.end(), {heads(a, 4), heads(a, 5), heads(a, 0)});
  return emit(a, std::move(call));
}

}  // namespace

void add_attention(Registry& ops) {
  ops.add("_scaled_dot_product_flash_attention_for_cpu",
          [](const Args& a) { return emit(a, describe(a, ir::attention::kForward, 0, 3)); });
  ops.add("_scaled_dot_product_flash_attention_for_cpu_backward", backward);
  for (const char* kind :
       {"flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"}) {
    // What follows the result and its log-sum-exp only describes dropout, for the backward op.
    ops.add_library(cat("_scaled_dot_product_", kind), 2);
    ops.add_library(cat("_scaled_dot_product_", kind, "_backward"), 4);
  }
}

}  // namespace kiln::aten
