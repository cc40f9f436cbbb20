#include "aten/attention.h"

#include <algorithm>
#include <cmath>

namespace kiln::aten {
namespace {

// Null unless each head is there `group` times over.
Term before_repeating(Term x, int64_t group) {
  Shape shape = x->shape;
  shape[1] = shape[1] / group;
  shape.push_back(context_of(x).constant(group));
  Exprs map = ir::dim_variables(context_of(x), shape);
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

}  // namespace

Attention::Attention(const Args& a, AttentionForm form)
    : query(a.tensor(form.query)),
      key(a.tensor(form.query + 1)),
      value(a.tensor(form.query + 2)),
      mask(a.tensor(form.mask)),
      is_causal(a.flag(form.dropout + 1)) {
  if (a.has(form.dropout) && !a.equals(form.dropout, 0)) throw Unsupported{"it has dropout"};
  const Shape& queries = query->shape;
  const Shape& keys = key->shape;
  Shape values = value->shape;
  const bool has_ranks = queries.size() == 4 && keys.size() == 4 && values.size() == 4;
  // A growing cache's two lengths may be different symbols. The kernel checks them.
  if (has_ranks && values[2]->hint == keys[2]->hint) values[2] = keys[2];
  if (!has_ranks || queries[3].constant().value_or(0) < 1 || keys != values ||
      keys[0] != queries[0] || keys[3] != queries[3] || keys[1].is(0) ||
      !sym::exact_div(queries[1], keys[1]))
    throw Unsupported{cat("its heads are of unusual shapes: [", join(queries), "], [", join(keys),
                          "] and [", join(values), ']')};
  scores = {queries[0], queries[1], queries[2], keys[2]};
  if (mask != nullptr &&
      (math_type(mask->dtype) != DType::kF32 || (mask->rank() != 2 && mask->rank() != 4) ||
       mask->shape.back() != scores.back() || ir::broadcast_shape(scores, mask->shape) != scores))
    throw Unsupported{"its mask has an unusual type or shape"};
  scale =
      a.has(form.scale) ? a.real(form.scale) : 1 / std::sqrt(static_cast<double>(queries[3]->hint));
}

bool Attention::undo_repeats() {
  const int64_t count = key->shape[1].constant().value_or(1);
  for (int64_t group = count; group > 1; --group) {
    if (count % group != 0) continue;
    const Term few_keys = before_repeating(key, group);
    const Term few_values = before_repeating(value, group);
    if (few_keys == nullptr || few_values == nullptr) continue;
    key = few_keys;
    value = few_values;
    return true;
  }
  return false;
}

Argument Attention::spread_mask(Argument in_memory) const {
  Layout& layout = in_memory.layout.value();
  Exprs strides(scores.size(), context_of(mask).constant(0));
  for (int dim = -mask->rank(); dim < 0; ++dim) {
    if (!mask->shape.end()[dim].is(1)) strides.end()[dim] = layout.strides.end()[dim];
  }
  layout = {scores, strides, layout.offset};
  return in_memory;
}

Call Attention::call(std::string_view name, std::vector<Argument> tensors) const {
  sym::Context& context = context_of(query);
  tensors.insert(
      tensors.begin() + 4,
      {{.kind = Argument::Kind::kFloat, .expr = context.constant(std::bit_cast<int64_t>(scale))},
       {.kind = Argument::Kind::kBool, .expr = context.constant(is_causal ? 1 : 0)}});
  return {.name = std::string(name),
          .arguments = std::move(tensors),
          .borrows = true,
          .writes_out = true};
}

Argument as_in_eager(const Args& a, size_t i) {
  Argument operand = a.importer().in_memory(a.at(i).number, false);
  const ir::Node& node = *a.importer().graph().nodes()[operand.number];
  if (!operand.layout) operand.layout = {node.shape, node.strides.value(), a.number(0)};
  return operand;
}

}  // namespace kiln::aten
