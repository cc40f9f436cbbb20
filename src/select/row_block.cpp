#include "select/row_block.h"

#include <algorithm>

namespace kiln::select {
namespace {

using ir::Node;
using ir::Prim;
using ir::Role;
using ir::Term;
using ir::Unsupported;

Expr flat_index(sym::Context& context, std::span<const Expr> index, std::span<const Expr> shape) {
  return dot(context, index, contiguous_strides({shape.begin(), shape.end()}));
}

// The index of an element, from its row and column.
Exprs index_at(const Shape& shape, int leading, Expr row, Expr column) {
  Exprs index = unflatten(row, std::span(shape).first(leading));
  if (leading < std::ssize(shape))
    std::ranges::copy(unflatten(column, std::span(shape).subspan(leading)),
                      std::back_inserter(index));
  return index;
}

// Follows copies and plain views from the value, whose index `map` is, and gives what they read.
const Node& source_behind(const Node* value, Exprs& map) {
  for (; value->prim == Prim::kCopy || value->is_plain_view(); value = value->operands[0]) {
    if (value->prim == Prim::kCopy) continue;
    const Exprs outer = std::exchange(map, {});
    map.reserve(value->map.size());
    for (const Expr e : value->map) map.push_back(substitute(e, sym::Role::kDim, outer));
  }
  return *value;
}

bool reduces_all(const Node& reduction, int begin, int end) {
  return std::all_of(reduction.shape.begin() + begin, reduction.shape.begin() + end,
                     [](Expr size) { return size.is(1); });
}

// Picks before the arithmetic, so that none of that has to be stored for the sake of one element.
Term pick(Term x, const std::function<Term(Term)>& from_memory,
          std::unordered_map<ir::Value, ir::Value>& picked) {
  if (const auto known = picked.find(x); known != picked.end()) return known->second;
  if (x->prim != Prim::kPointwise) return picked[x] = from_memory(x);
  Node own = *static_cast<ir::Value>(x);
  for (ir::Value& operand : own.operands) operand = pick(operand, from_memory, picked);
  own.shape = own.operands[0]->shape;
  return picked[x] = x->graph->add(std::move(own));
}

}  // namespace

Term EarlyValues::whole(const Node& node) {
  if (&node == uses_.scale)
    return ir::constant(graph_, node.dtype, node.device, ir::Scalar::of_real(node.dtype, 1),
                        node.shape);
  if (copies_[node.id] != nullptr) return copies_[node.id];
  if (const auto known = moved_.find(&node); known != moved_.end()) return known->second;
  if (!is_pure(node) || uses_.is_unmovable[node.id]) throw Unsupported{"it is known too late"};
  Node copy = node;
  for (ir::Value& operand : copy.operands) operand = whole(*operand);
  copy.fresh = false;
  return moved_[&node] = graph_.adopt(std::move(copy));
}

// How many of the first dimensions together count the rows.
std::optional<int> RowBlock::leading_dims(const Node& node) const {
  for (int count = 1; count <= node.rank(); ++count) {
    if (element_count(rows_.context(), std::span(node.shape).first(count)) == rows_) return count;
  }
  return {};
}

// A square matrix has as many sums of columns as of rows, so the result's size does not tell.
bool RowBlock::keeps_rows(const Node& reduction) const {
  const std::optional<int> leading = leading_dims(reduction);
  return leading && leading == leading_dims(*reduction.operands[0]);
}

bool RowBlock::reads_wide_rows(const Node& node) {
  if (const auto known = reads_wide_rows_.find(&node); known != reads_wide_rows_.end())
    return known->second;
  const WideUses& uses = early_.uses();
  const bool is_large = 2 * element_count(&node)->hint > element_count(uses.product)->hint;
  const auto reads = [&](const Node* operand) { return reads_wide_rows(*operand); };
  return reads_wide_rows_[&node] =
             &node == uses.product || (is_pure(node) && leading_dims(node) &&
                                       (is_large || std::ranges::any_of(node.operands, reads)));
}

Term RowBlock::rows_of(const Node& node) {
  if (const auto known = built_.find(&node); known != built_.end()) return known->second;
  const Term computed = reads_wide_rows(node) ? compute(node) : Term();
  return built_[&node] = computed != nullptr ? computed : cut(node);
}

// Takes the rows from the whole value. A copy keeps where they start out of the large kernels.
Term RowBlock::cut(const Node& node, bool is_transposed) {
  const std::optional<int> leading = is_transposed ? 1 : leading_dims(node);
  if (!leading) throw Unsupported{"a value does not have the product's rows"};
  sym::Context& context = rows_.context();
  const Shape shape{length_, is_transposed
                                 ? node.shape[0]
                                 : element_count(context, std::span(node.shape).subspan(*leading))};
  const Exprs at = ir::dim_variables(context, shape);
  const Expr row = sym::min(start_ + at[0], rows_ - 1);
  Exprs map = is_transposed ? Exprs{at[1], row} : index_at(node.shape, *leading, row, at[1]);
  const Term whole = early_.whole(node);
  const Node& source = source_behind(whole, map);
  const Term rows = view(early_.graph().nodes()[source.id].get(), shape, map);
  const int64_t count = element_count(&source)->hint;
  if (source.prim == Prim::kConstant || 2 * count > element_count(early_.uses().product)->hint ||
      std::ranges::none_of(map, [&](Expr e) { return e.uses(at[0]); }))
    return rows;
  if (count >= element_count(&node)->hint) return copy(rows, contiguous_strides(shape), true);
  if (std::ranges::any_of(map, [&](Expr e) { return !at[1].is(0) && e.uses(at[1]); })) return rows;
  const Shape column{length_, context.constant(1)};
  return broadcast(copy(view(rows, column, ir::dim_variables(context, column)),
                        contiguous_strides(column), true),
                   shape);
}

// If `map` takes each element of `domain` to the same row of the source, gives its column there,
// in terms of a block's own column.
std::optional<Expr> RowBlock::column_within(const Node& source, const Exprs& map,
                                            const Shape& domain, int leading) const {
  const std::optional<int> own = leading_dims(source);
  if (!own) return {};
  sym::Context& context = rows_.context();
  const Exprs index = ir::dim_variables(context, domain);
  if (flat_index(context, std::span(map).first(*own), std::span(source.shape).first(*own)) !=
      flat_index(context, std::span(index).first(leading), std::span(domain).first(leading)))
    return {};
  const Expr column =
      flat_index(context, std::span(map).subspan(*own), std::span(source.shape).subspan(*own));
  if (std::ranges::any_of(std::span(index).first(leading),
                          [&](Expr e) { return !e.is(0) && column.uses(e); }))
    return {};
  const Expr width = element_count(context, std::span(domain).subspan(leading));
  return substitute(
      column, sym::Role::kDim,
      index_at(domain, leading, context.constant(0), context.index(sym::Role::kDim, 1, width)));
}

// Gives null for a node that mixes rows, which may still be known whole.
Term RowBlock::compute(const Node& node) {
  switch (node.prim) {
    case Prim::kHeavy:
      return compute_product(node, {});
    case Prim::kCopy:
      return rows_of(*node.operands[0]);
    case Prim::kView:
      return compute_view(node);
    case Prim::kScatter:
      return compute_scatter(node);
    case Prim::kPointwise: {
      Node own = node;
      for (ir::Value& operand : own.operands) operand = rows_of(*operand);
      own.shape = own.operands[0]->shape;
      return early_.graph().adopt(std::move(own));
    }
    case Prim::kReduce: {
      const std::optional<int> leading = leading_dims(node);
      if (!leading || !keeps_rows(node) || !reduces_all(node, *leading, node.rank())) return {};
      const Term x = rows_of(*node.operands[0]);
      reduces_rows_ |= early_.uses().is_wide(*node.operands[0]);
      early_.graph().set_origin(node.origin);
      return reduce(node.reducer, x, {1});
    }
    default:
      return {};
  }
}

Term RowBlock::compute_view(const Node& node) {
  const std::optional<int> leading = leading_dims(node);
  if (!leading || !node.conditions.empty()) return {};
  Exprs map = node.map;
  const Node& source = source_behind(node.operands[0], map);
  const std::optional<Expr> column = column_within(source, map, node.shape, *leading);
  if (!column) return {};
  const Term x = rows_of(source);
  std::vector<ir::Indirect> indirect;
  indirect.reserve(node.bounds.size());
  for (size_t k = 0; k < node.bounds.size(); ++k)
    indirect.push_back({rows_of(*node.operands[k + 1]), node.bounds[k]});
  const Shape shape{length_,
                    element_count(rows_.context(), std::span(node.shape).subspan(*leading))};
  const Exprs at{ir::dim_variables(rows_.context(), shape)[0], *column};
  early_.graph().set_origin(node.origin);
  if (indirect.empty()) return view(x, shape, at);
  std::unordered_map<ir::Value, ir::Value> picked;
  return pick(x, [&](Term whole) { return gather(whole, shape, at, indirect); }, picked);
}

Term RowBlock::compute_scatter(const Node& node) {
  const Node& updates = *node.operands[1];
  const std::optional<int> leading = leading_dims(updates);
  const std::optional<Expr> column =
      leading ? column_within(node, node.map, updates.shape, *leading) : std::nullopt;
  if (!column) return {};
  Node own = node;
  for (ir::Value& operand : own.operands) operand = rows_of(*operand);
  own.shape = own.operands[0]->shape;
  own.map = {ir::dim_variables(rows_.context(), own.shape)[0], *column};
  return early_.graph().adopt(std::move(own));
}

Term RowBlock::matrix_rows(const Node& matrix, bool is_transposed) {
  if (!is_transposed) return rows_of(matrix);
  if (!early_.uses().follows[matrix.id]) return cut(matrix, true);
  const Shape domain{matrix.shape[1], matrix.shape[0]};
  const Exprs index = ir::dim_variables(rows_.context(), domain);
  Exprs map{index[1], index[0]};
  const Node& source = source_behind(&matrix, map);
  const std::optional<Expr> column = column_within(source, map, domain, 1);
  if (!column || domain[0] != rows_) throw Unsupported{"a product mixes the rows"};
  const Shape shape{length_, domain[1]};
  return view(rows_of(source), shape, {ir::dim_variables(rows_.context(), shape)[0], *column});
}

Term RowBlock::without_repeats(Term x) const {
  if (sym::is_nonnegative(rows_ - start_ - length_)) return x;
  return where(lt(positions(x, 0), rows_ - start_), x, 0);
}

Factor RowBlock::block_factor(const Node& matrix, bool is_transposed) {
  const Term rows = matrix_rows(matrix, is_transposed);
  const Exprs strides = contiguous_strides(rows->shape);
  // Both of a gradient's products read one copy.
  ir::Value& stored = stored_[rows];
  if (stored == nullptr && rows->prim == Prim::kCopy) stored = rows;
  if (stored == nullptr)
    stored = copy(early_.uses().follows[matrix.id] ? without_repeats(rows) : rows, strides, true);
  if (!is_transposed) return {stored, tensor_argument(stored)};
  const Term turned = permute(stored, std::array{1, 0});
  Argument argument = tensor_argument(stored);
  argument.layout = {turned->shape, {strides[1], strides[0]}, rows_.context().constant(0)};
  return {turned, std::move(argument)};
}

Factor RowBlock::whole_factor(const Node& heavy, Role role) {
  return same_factor(heavy, role, [&](const Node& node) { return early_.whole(node); });
}

Term RowBlock::compute_product(const Node& node, Term so_far) {
  const WideUses& uses = early_.uses();
  const Node& left = *operand_in_role(node, Role::kLeft);
  const Node& right = *operand_in_role(node, Role::kRight);
  const Node* addend = operand_in_role(node, Role::kAddend);
  const bool is_sum = &node != uses.product && is_total(node);
  if (!is_plain_product(node) || (uses.follows[left.id] && uses.follows[right.id]) ||
      (addend != nullptr && &node != uses.product))
    throw Unsupported{"a product mixes the rows"};
  if (uses.is_late[(uses.follows[left.id] ? right : left).id])
    throw Unsupported{"a factor is known too late"};

  std::vector<Factor> factors;
  if (addend != nullptr) factors.push_back(whole_factor(node, Role::kAddend));
  if (so_far != nullptr) {
    const Term stored = copy(so_far->operands[0], so_far->operands[0]->strides, false);
    factors.push_back({so_far, tensor_argument(stored)});
  }
  factors.push_back(block_factor(left, is_sum));
  factors.push_back(is_sum ? block_factor(right, false) : whole_factor(node, Role::kRight));

  return add_product(early_.graph(), node, factors);
}

bool RowBlock::is_total(const Node& exit) const {
  if (exit.prim == Prim::kReduce) return !keeps_rows(exit);
  if (exit.prim != Prim::kHeavy) return false;
  const Node& left = *operand_in_role(exit, Role::kLeft);
  if (!early_.uses().is_wide(left)) return true;
  // The matrix may be square, so its shape does not tell whether it is transposed.
  Exprs map = ir::dim_variables(rows_.context(), left.shape);
  return !column_within(source_behind(&left, map), map, left.shape, 1);
}

Term RowBlock::build(const Node& exit, Term so_far) {
  if (exit.prim == Prim::kHeavy) return compute_product(exit, so_far);
  if (!is_total(exit)) {
    // Stored now, it lets go of the block's wide values.
    const Term rows = rows_of(exit);
    return copy(rows, contiguous_strides(rows->shape), true);
  }
  const Node& terms = *exit.operands[0];
  const std::optional<int> leading = leading_dims(terms);
  if (!leading || exit.reducer != ir::Reducer::kSum || !reduces_all(exit, 0, *leading))
    throw Unsupported{"a reduction mixes the rows"};
  const bool keeps_columns = exit.dims.back() < *leading;
  if (!keeps_columns && !reduces_all(exit, *leading, exit.rank()))
    throw Unsupported{"a reduction takes parts of the rows"};
  const Term rows = without_repeats(rows_of(terms));
  early_.graph().set_origin(exit.origin);
  const Term share = sum(keeps_columns ? rows : sum(rows, {1}), {0});
  return so_far != nullptr ? so_far + share : share;
}

}  // namespace kiln::select
