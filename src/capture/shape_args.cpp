#include <algorithm>

#include "capture/shape_rules.h"

namespace kiln::capture {

ShapeArgs::ShapeArgs(Symbols& symbols, const Call& call, std::span<const Geometry> operands,
                     const Geometries& examples)
    : symbols_(symbols), call_(call), operands_(operands), examples_(examples) {}

const Argument& ShapeArgs::at(size_t i) const {
  static const Argument none;
  return i < count() ? call_.arguments[i] : none;
}

const Geometry& ShapeArgs::geometry(const Argument& tensor) const {
  if (tensor.kind != Argument::Kind::kTensor) throw NoRule();
  return operands_[tensor.number];
}

const Geometry& ShapeArgs::example(size_t k) const {
  if (k < examples_.size()) {
    if (const auto& example = examples_[k]) return *example;
  }
  throw NoRule();
}

Expr ShapeArgs::size(size_t i) {
  if (at(i).kind != Argument::Kind::kInt) throw NoRule();
  let_vary(i);
  return at(i).expr;
}

Exprs ShapeArgs::list(size_t i) {
  let_vary(i);
  Exprs result;
  for (const Argument& item : at(i).items) {
    if (item.kind != Argument::Kind::kInt) throw NoRule();
    result.push_back(item.expr);
  }
  return result;
}

void ShapeArgs::let_all_vary() {
  for (size_t i = 0; i < count(); ++i) let_vary(i);
}

int64_t ShapeArgs::integer(size_t i) const {
  if (!at(i).expr || at(i).kind == Argument::Kind::kFloat) throw NoRule();
  return symbols_.pin(at(i).expr);
}

std::vector<int64_t> ShapeArgs::integers(size_t i, size_t count) const {
  std::vector<int64_t> result;
  if (at(i).expr) result.push_back(integer(i));
  for (const Argument& item : at(i).items) result.push_back(symbols_.pin(item.expr));
  if (result.size() == 1 && count > 1) result.resize(count, result[0]);
  return result;
}

int ShapeArgs::dim(size_t i, int rank) const {
  if (rank == 0) throw NoRule();
  const int64_t dim = integer(i);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

void ShapeArgs::require(const Condition& condition) const {
  if (!condition.holds()) throw NoRule();
  symbols_.require(condition);
}

void ShapeArgs::same(std::span<const Expr> a, std::span<const Expr> b) const {
  if (a.size() != b.size()) throw NoRule();
  for (size_t dim = 0; dim < a.size(); ++dim) {
    if (a[dim] != b[dim]) same(a[dim], b[dim]);
  }
}

Shape ShapeArgs::broadcast(const Shape& a, const Shape& b) const {
  if (a.size() < b.size()) return broadcast(b, a);
  Shape result = a;
  for (size_t dim = 0; dim < b.size(); ++dim) {
    Expr& size = result[a.size() - b.size() + dim];
    if (size == b[dim] || b[dim].is(1)) continue;
    if (!size.is(1)) same(size, b[dim]);
    if (size.is(1) || b[dim].constant()) size = b[dim];
  }
  return result;
}

Shape ShapeArgs::pin(std::span<const Expr> sizes) const {
  Shape result;
  for (const Expr size : sizes) result.push_back(pin(size));
  return result;
}

void ShapeArgs::pin_tensors(std::initializer_list<size_t> positions) const {
  for (const size_t i : positions) {
    if (is_tensor(i)) pin(sizes(i));
  }
}

void ShapeArgs::pin_other_numbers() const {
  for (size_t i = 0; i < count(); ++i) {
    if (varies_.contains(i)) continue;
    const std::span one(&at(i), 1);
    for_each_leaf(one, [&](const Argument& argument) {
      if (argument.expr) pin(argument.expr);
    });
  }
}

Exprs replaced(Exprs sizes, int dim, std::initializer_list<Expr> by) {
  sizes.insert(sizes.erase(sizes.begin() + dim), by);
  return sizes;
}

namespace {

// These three take the branch of this call, unless that depends on data and must stay open.
Expr from_front(ShapeArgs& a, Expr position, Expr size) {
  const Condition is_from_front = at_most(a.number(0), position);
  if (!a.is_open(is_from_front)) return a.decide(is_from_front) ? position : position + size;
  return position + size * sym::min(sym::max(-position, a.number(0)), a.number(1));
}

Expr no_more_than(ShapeArgs& a, Expr value, Expr most) {
  if (a.is_open(at_most(value, most))) return sym::min(value, most);
  return a.decide(at_most(value, most)) ? value : most;
}

Expr no_less_than_zero(ShapeArgs& a, Expr value, const Condition& is_kept) {
  if (a.is_open(is_kept)) return sym::max(value, a.number(0));
  return a.decide(is_kept) ? value : a.number(0);
}

}  // namespace

std::pair<Expr, Expr> slice_of(ShapeArgs& a, Expr size, size_t start, size_t end, size_t step) {
  const Expr zero = a.number(0);
  const auto clamped = [&](size_t i, Expr absent) {
    if (!a.has(i)) return absent;
    const Expr position = a.size(i);
    // Arithmetic on a bound that stands for "no end" would overflow.
    if (position->lo > sym::kInfinity / 2) return size;
    if (position->hi < -sym::kInfinity / 2 || size.is(0)) return zero;
    const Expr counted = from_front(a, position, size);
    if (counted == position) return no_more_than(a, position, size);
    // A window that just fits then goes with the shorter sequences, which it also takes whole.
    const Expr within = no_less_than_zero(a, counted, less(zero, counted));
    return counted == position + size ? within : sym::min(within, size);
  };
  const Expr first = clamped(start, zero);
  const Expr last = clamped(end, size);
  return {ceil_div(no_less_than_zero(a, last - first, at_most(first, last)), a.integer(step)),
          first};
}

Expr selected(ShapeArgs& a, Expr size, size_t position) {
  const Expr index = from_front(a, a.size(position), size);
  a.require(at_most(a.number(0), index));
  a.require(less(index, size));
  return index;
}

}  // namespace kiln::capture
