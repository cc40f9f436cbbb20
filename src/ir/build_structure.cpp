// Builders for everything that moves or combines elements.
#include <algorithm>

#include "ir/build.h"

namespace kiln::ir {
namespace {

void add_indices(Node& node, const Shape& domain, const std::vector<Indirect>& indirect) {
  for (const auto& [index, bound] : indirect) {
    node.operands.push_back(broadcast(cast(index, DType::kI64), domain));
    node.bounds.push_back(bound);
  }
}

// Fills `map` for one run of dimensions at a time, so that only real splits divide.
void map_reshape(const Shape& from, const Shape& to, const Exprs& index, Exprs& map) {
  sym::Context& context = map[0].context();
  size_t from_begin = 0;
  size_t to_begin = 0;
  const auto count = [&](const Shape& shape, size_t begin, size_t end) {
    return kiln::element_count(context, std::span(shape).subspan(begin, end - begin));
  };
  while (from_begin < from.size()) {
    size_t from_end = from_begin + 1;
    size_t to_end = to_begin;
    while (from_end < from.size() || to_end < to.size()) {
      const Expr have = count(from, from_begin, from_end);
      const Expr want = count(to, to_begin, to_end);
      if (have == want) break;
      const bool grow_target = to_end < to.size() && want->hint <= have->hint;
      ++(grow_target || from_end == from.size() ? to_end : from_end);
    }
    Expr flat = context.constant(0);
    for (size_t dim = to_begin; dim < to_end; ++dim) flat = flat * to[dim] + index[dim];
    const Exprs run = unflatten(flat, std::span(from).subspan(from_begin, from_end - from_begin));
    std::ranges::copy(run, map.begin() + static_cast<ptrdiff_t>(from_begin));
    from_begin = from_end;
    to_begin = to_end;
  }
}

}  // namespace

Term view(Term x, Shape shape, Exprs map, const Exprs& conditions, Scalar fill) {
  Node node = derived(Prim::kView, x, {x});
  for (const Expr condition : conditions) {
    if (!sym::is_nonnegative(condition)) node.conditions.push_back(condition);
  }
  if (node.conditions.empty()) {
    if (x->prim == Prim::kConstant) {
      return constant(*x->graph, x->dtype, x->device, x->scalar, std::move(shape));
    }
    if (shape == x->shape && map == dim_variables(context_of(x), shape)) return x;
  } else {
    node.scalar = fill;
  }
  node.shape = std::move(shape);
  node.map = std::move(map);
  return x->graph->add(std::move(node));
}

Term reshape(Term x, Shape shape) {
  if (shape == x->shape) return x;
  sym::Context& context = context_of(x);
  Exprs map(x->rank(), context.constant(0));
  if (!map.empty() && !element_count(x).is(0)) {
    map_reshape(x->shape, shape, dim_variables(context, shape), map);
  }
  return view(x, std::move(shape), std::move(map));
}

Shape broadcast_shape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shape(b, a);
  Shape shape = a;
  for (size_t dim = 0; dim < b.size(); ++dim) {
    Expr& size = shape[a.size() - b.size() + dim];
    if (size.is(1)) size = b[dim];
    if (size != b[dim] && !b[dim].is(1)) throw Unsupported{cat("is ", size, " equal to ", b[dim])};
  }
  return shape;
}

Term broadcast(Term x, const Shape& shape) {
  if (shape == x->shape) return x;
  if (broadcast_shape(shape, x->shape) != shape) throw Unsupported{"shapes do not broadcast"};
  const Exprs index = dim_variables(context_of(x), shape);
  Exprs map(index.end() - x->rank(), index.end());
  for (int dim = 0; dim < x->rank(); ++dim) {
    if (x->shape[dim].is(1)) map[dim] = context_of(x).constant(0);
  }
  return view(x, shape, std::move(map));
}

Term permute(Term x, std::span<const int> order) {
  Shape shape;
  for (const int dim : order) shape.push_back(x->shape[dim]);
  const Exprs index = dim_variables(context_of(x), shape);
  Exprs map(order.size());
  for (size_t dim = 0; dim < order.size(); ++dim) map[order[dim]] = index[dim];
  return view(x, std::move(shape), std::move(map));
}

Term slice(Term x, int dim, Expr start, Expr length, int64_t step) {
  Shape shape = x->shape;
  shape[dim] = length;
  Exprs map = dim_variables(context_of(x), shape);
  map[dim] = map[dim] * step + start;
  return view(x, std::move(shape), std::move(map));
}

Term pad(Term x, const Exprs& before, const Exprs& after, Scalar fill) {
  Shape shape = x->shape;
  for (int dim = 0; dim < x->rank(); ++dim) shape[dim] = shape[dim] + before[dim] + after[dim];
  Exprs map = dim_variables(context_of(x), shape);
  Exprs conditions;
  for (int dim = 0; dim < x->rank(); ++dim) {
    map[dim] = map[dim] - before[dim];
    if (!before[dim].is(0)) conditions.push_back(map[dim]);
    if (!after[dim].is(0)) conditions.push_back(x->shape[dim] - 1 - map[dim]);
  }
  return view(x, std::move(shape), std::move(map), conditions, fill);
}

Term concat(const std::vector<Term>& parts, int dim) {
  if (parts.size() == 1) return parts[0];
  Node node = derived(Prim::kConcat, parts[0], {parts.begin(), parts.end()});
  node.dims = {dim};
  Expr total = context_of(parts[0]).constant(0);
  for (const Term part : parts) {
    node.shape[dim] = part->shape[dim];
    if (node.shape != part->shape) throw Unsupported{"the parts' sizes may differ"};
    total = total + part->shape[dim];
  }
  node.shape[dim] = total;
  return parts[0]->graph->add(std::move(node));
}

Expr indirect_variable(const std::vector<Indirect>& indirect, int number) {
  const Expr bound = indirect[number].bound;
  return bound.context().index(sym::Role::kIndirect, number, bound);
}

Term gather(Term x, Shape shape, Exprs map, const std::vector<Indirect>& indirect) {
  Node node = derived(Prim::kView, x, {x});
  add_indices(node, shape, indirect);
  node.shape = std::move(shape);
  node.map = std::move(map);
  return x->graph->add(std::move(node));
}

Term scatter(Term base, Term updates, Exprs map, const std::vector<Indirect>& indirect,
             std::optional<Reducer> combine) {
  if (combine && !accepts(Domain::kNumber, base->dtype)) {
    throw Unsupported{cat("no scattered ", traits(*combine).name, " of ", base->dtype)};
  }
  Node node = derived(Prim::kScatter, base, {base, updates});
  add_indices(node, updates->shape, indirect);
  node.map = std::move(map);
  node.accumulates = combine.has_value();
  node.reducer = combine.value_or(Reducer::kSum);
  return base->graph->add(std::move(node));
}

Term reduce(Reducer reducer, Term x, std::vector<int> dims) {
  std::erase_if(dims, [&](int dim) { return x->shape[dim].is(1); });
  if (dims.empty()) return reducer == Reducer::kSquaredDeviations ? x - x : x;
  if (!accepts(traits(traits(reducer).combine).domain, x->dtype)) {
    throw Unsupported{cat("no ", traits(reducer).name, " of ", x->dtype)};
  }
  Node node = derived(Prim::kReduce, x, {x});
  for (const int dim : dims) node.shape[dim] = context_of(x).constant(1);
  if (std::ranges::any_of(dims, [&](int dim) { return x->shape[dim].is(0); })) {
    return constant(*x->graph, x->dtype, x->device, identity(reducer, x->dtype), node.shape);
  }
  std::ranges::sort(dims);
  node.reducer = reducer;
  node.dims = std::move(dims);
  return x->graph->add(std::move(node));
}

Term product(Term left, Term right, std::vector<int> dims, bool allows_tf32, bool allows_one_row) {
  Node node = derived(Prim::kProduct, left, {left, right});
  node.allows_tf32 = allows_tf32;
  const Shape whole = node.shape = broadcast_shape(left->shape, right->shape);
  std::erase_if(dims, [&](int dim) { return whole[dim].is(1); });
  for (const int dim : dims) node.shape[dim] = context_of(left).constant(1);
  const auto has_rows = [&](Term other) {
    for (int dim = 0; dim < node.rank(); ++dim) {
      if (other->shape[dim] != node.shape[dim] && other->shape[dim].is(1)) return true;
    }
    return false;
  };
  if (dims.empty() || !has_rows(left) || !(has_rows(right) || allows_one_row) ||
      kiln::element_count(context_of(left), whole).is(0))
    return sum(left * right, std::move(dims));
  node.dims = std::move(dims);
  return left->graph->add(std::move(node));
}

Term scan(Reducer reducer, Term x, int dim) {
  if (x->rank() == 0 || x->shape[dim].is(1)) return x;
  Node node = derived(Prim::kScan, x, {x});
  node.reducer = reducer;
  node.dims = {dim};
  return x->graph->add(std::move(node));
}

Term copy(Term x, std::optional<Exprs> strides, bool fresh) {
  Node node = derived(Prim::kCopy, x, {x});
  node.strides = std::move(strides);
  node.fresh = fresh;
  return x->graph->add(std::move(node));
}

}  // namespace kiln::ir
