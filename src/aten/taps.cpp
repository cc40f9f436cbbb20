#include "aten/taps.h"

#include <algorithm>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

constexpr int64_t kLargestUnrolledWindow = 27;

}  // namespace

Taps::Taps(const Args& a, Shape result, const Shape& window, const Locate& locate)
    : a_(a), result_(std::move(result)), shape_(result_) {
  const int64_t count = element_count(a.context(), window).constant().value_or(0);
  const bool unrolls = count > 0 && count <= kLargestUnrolledWindow;
  if (!unrolls) shape_.insert(shape_.end(), window.begin(), window.end());
  const Exprs all = a.indices(shape_);
  const Exprs index(all.begin(), all.begin() + std::ssize(result_));
  if (!unrolls) reaches_.push_back(locate(index, {all.begin() + std::ssize(result_), all.end()}));
  for (int64_t k = 0; unrolls && k < count; ++k)
    reaches_.push_back(locate(index, unflatten(a.number(k), window)));
}

Term Taps::fold(Reducer reducer, const std::function<Term(const Reach&)>& value) const {
  Term total = value(reaches_[0]);
  for (size_t k = 1; k < reaches_.size(); ++k)
    total = ir::apply(traits(reducer).combine, {total, value(reaches_[k])});
  return reshape(reduce(reducer, total, dim_range(static_cast<int>(result_.size()), total->rank())),
                 result_);
}

Term Taps::read(Term x, const Reach& reach, ir::Scalar outside) const {
  return view(x, shape_, reach.map, reach.conditions, outside);
}

Expr Taps::plane_position(const Exprs& index, const Shape& shape, int rank) const {
  Expr flat = a_.number(0);
  for (size_t dim = shape.size() - rank; dim < shape.size(); ++dim)
    flat = flat * shape[dim] + index[dim];
  return flat;
}

DType Taps::position_type(const Shape& shape, int rank) const {
  const Expr plane = element_count(a_.context(), std::span(shape).last(rank));
  return plane->hi < INT32_MAX / 2 ? DType::kI32 : DType::kI64;
}

Term Taps::sum(Term x) const {
  return fold(Reducer::kSum, [&](const Reach& reach) { return read(x, reach); });
}

Results Taps::pick_maximum(Term x, int rank) const {
  const auto element = [&](const Reach& reach) {
    return read(x, reach, identity(Reducer::kMax, x->dtype));
  };
  const Term top = fold(Reducer::kMax, element);
  Exprs own = a_.indices(shape_);
  own.resize(result_.size());
  const Term top_at_taps = view(top, shape_, std::move(own));
  // Counted from the window's start, positions take so few bits that a backward can keep them.
  const DType dtype = position_type(x->shape, rank);
  const Expr first = plane_position(reaches_[0].map, x->shape, rank);
  const auto is_near = [&](const Reach& reach) {
    const Expr distance = plane_position(reach.map, x->shape, rank) - first;
    return distance->lo >= 0 && distance->hi <= INT16_MAX;
  };
  const bool is_narrow = shape_ == result_ && std::ranges::all_of(reaches_, is_near);
  const Expr start = is_narrow ? first : a_.number(0);
  // Eager picks the first maximum, but the last NaN. Negated, NaNs' positions come first.
  const Term choice = fold(Reducer::kMin, [&](const Reach& reach) {
    const Term position =
        a_.index_value(dtype, plane_position(reach.map, x->shape, rank) - start, shape_);
    const Term inside = read(a_.constant(DType::kBool, 1, x->shape), reach);
    const Term never = ir::constant(*x->graph, position->dtype, x->device,
                                    identity(Reducer::kMin, position->dtype));
    const Term value = element(reach);
    return where(is_nan(value), ~position, where(inside & eq(value, top_at_taps), position, never));
  });
  const Term picked = where(lt(choice, 0), ~choice, choice);
  if (!is_narrow) return {top, picked};
  return {top, cast(cast(picked, DType::kI16), dtype) + a_.index_value(dtype, start, result_)};
}

Term Taps::sum_where_picked(Term x, Term picked, int rank) const {
  const Term own = a_.index_value(position_type(result_, rank),
                                  plane_position(a_.indices(shape_), result_, rank), shape_);
  picked = cast(picked, own->dtype);
  return fold(Reducer::kSum, [&](const Reach& reach) {
    return where(eq(read(picked, reach), own), read(x, reach), 0);
  });
}

}  // namespace kiln::aten
