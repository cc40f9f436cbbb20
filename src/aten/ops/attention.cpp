// Fused attention is a kernel of Kiln's own on a CPU, and goes to PyTorch's libraries on a GPU.
#include <algorithm>
#include <cmath>

#include "aten/compose.h"
#include "ir/kernel_calls.h"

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

// Keys or values that a model has repeated for each head of a group, as they were before; or null.
Term before_repeating(const Args& a, Term x, int64_t group) {
  Shape shape = x->shape;
  shape[1] = shape[1] / group;
  shape.push_back(a.number(group));
  Exprs map = a.indices(shape);
  const Expr member = map.back();
  map.pop_back();
  map[1] = map[1] * group + member;
  shape.pop_back();
  for (; x->is_plain_view(); x = x->operands[0]) {
    Exprs inner;
    for (const Expr e : x->map) inner.push_back(substitute(e, sym::Role::kDim, map));
    map = std::move(inner);
  }
  if (std::ranges::any_of(map, [&](Expr e) { return e.uses(member); })) return {};
  return view(x, std::move(shape), std::move(map));
}

// The kernel reads one head of keys and values for a whole group of queries.
void undo_repeats(const Args& a, Call& call) {
  const int64_t count = a.tensor(1)->shape[1].constant().value_or(1);
  for (int64_t group = count; group > 1; --group) {
    if (count % group != 0) continue;
    const Term key = before_repeating(a, a.tensor(1), group);
    const Term value = before_repeating(a, a.tensor(2), group);
    if (key == nullptr || value == nullptr) continue;
    call.arguments[1] = library_operand(widen(key), contiguous_strides(key->shape));
    call.arguments[2] = library_operand(widen(value), contiguous_strides(value->shape));
    return;
  }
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
  Shape value = a.tensor(first + 2)->shape;
  // A growing cache's two lengths may be different symbols. The kernel checks them.
  if (value[2]->hint == key[2]->hint) value[2] = key[2];
  const int64_t width = query.back().constant().value_or(0);
  if (!a.multiplies_itself() || !a.equals(options, 0))
    throw Unsupported{"PyTorch's library serves this type, or dropout"};
  if (width < 1 || width > ir::attention::kWidestHead || key != value || key[0] != query[0] ||
      !sym::exact_div(query[1], key[1]) || key[1].is(0))
    throw Unsupported{cat("its heads are too wide, or of unusual shapes: [", join(query), "], [",
                          join(key), "] and [", join(value), ']')};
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

Results forward(const Args& a) {
  Call call = describe(a, ir::attention::kForward, 0, 3);
  undo_repeats(a, call);
  return emit(a, std::move(call));
}

Results backward(const Args& a) {
  Call call = describe(a, ir::attention::kBackward, 1, 6);
  call.arguments.insert(call.arguments.end(), {heads(a, 4), heads(a, 5), heads(a, 0)});
  return emit(a, std::move(call));
}

}  // namespace

void add_attention(Registry& ops) {
  ops.add("_scaled_dot_product_flash_attention_for_cpu", forward);
  ops.add("_scaled_dot_product_flash_attention_for_cpu_backward", backward);
  for (const char* kind :
       {"flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"}) {
    // What follows the result and its log-sum-exp only describes dropout, for the backward op.
    ops.add_library(cat("_scaled_dot_product_", kind), 2);
    ops.add_library(cat("_scaled_dot_product_", kind, "_backward"), 4);
  }
}

}  // namespace kiln::aten
