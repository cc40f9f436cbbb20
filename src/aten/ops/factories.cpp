// Tensors made from numbers alone, and conversions.
#include <cmath>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

Term filled_from(const Args& a, size_t i) { return broadcast(a.value(i, a.dtype()), a.shape()); }

// Integers may be counted with a float such as -1.0.
Expr whole_number(const Args& a, size_t i) {
  if (a.at(i).kind == Argument::Kind::kInt) return a.size(i);
  const double number = a.real(i);
  if (number != std::trunc(number) || std::abs(number) > 0x1p53)
    throw Unsupported{"integers from fractional bounds"};
  return a.number(static_cast<int64_t>(number));
}

Term arange(const Args& a, std::optional<size_t> start, std::optional<size_t> step) {
  const Expr position = a.indices(a.shape())[0];
  const auto is_whole = [&](std::optional<size_t> i) {
    return !i || a.at(*i).kind == Argument::Kind::kInt;
  };
  if (!is_float(a.dtype()) || (is_whole(start) && is_whole(step))) {
    const Expr stepped = step ? position * whole_number(a, *step) : position;
    return a.index_value(a.dtype(), start ? stepped + whole_number(a, *start) : stepped, a.shape());
  }
  // Eager works in float32 for 16-bit results on every device.
  const DType wide =
      a.rules().widens_to_float64 && !is_half(a.dtype()) ? DType::kF64 : math_type(a.dtype());
  const Term stride = step ? a.value(*step, wide) : a.constant(wide, 1);
  return ir::apply(Op::kFma, {a.index_value(wide, position, a.shape()), stride,
                              a.value(start.value_or(0), wide)});
}

Term linspace(const Args& a) {
  const Expr steps = a.shape()[0];
  if (!is_float(a.dtype()) || is_half(a.dtype()))
    throw Unsupported{"eager rounds its steps in this type"};
  const Term start = a.operand(0);
  const Term end = a.operand(1);
  const Expr position = a.indices(a.shape())[0];
  const auto count = [&](Expr e) { return a.index_value(start->dtype, e, a.shape()); };
  const Term step = (end - start) / sym::max(steps - 1, a.number(1));
  // Each half counts from its own end, so both ends are exact.
  const Term in_first_half =
      lt(a.index_value(DType::kI64, position, a.shape()), sym::max(steps / 2, a.number(1)));
  return where(in_first_half, ir::apply(Op::kFma, {step, count(position), start}),
               ir::apply(Op::kFma, {-step, count(steps - 1 - position), end}));
}

Term eye(const Args& a) {
  const Exprs index = a.indices(a.shape());
  return eq(a.index_value(DType::kI64, index[0] - index[1], a.shape()), 0);
}

}  // namespace

void add_factories(Registry& ops) {
  ops.add(
      "zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided "
      "new_empty_strided empty_permuted",
      [](const Args& a) { return a.constant(a.dtype(), 0, a.shape()); });
  ops.add("ones ones_like new_ones",
          [](const Args& a) { return a.constant(a.dtype(), 1, a.shape()); });
  ops.add("scalar_tensor", [](const Args& a) { return filled_from(a, 0); });
  ops.add("full full_like fill.Scalar fill.Tensor copy",
          [](const Args& a) { return filled_from(a, 1); });
  ops.add("new_full", [](const Args& a) { return filled_from(a, 2); });
  ops.add("arange", [](const Args& a) { return arange(a, {}, {}); });
  ops.add("arange.start", [](const Args& a) { return arange(a, 0, {}); });
  ops.add("arange.start_step", [](const Args& a) { return arange(a, 0, 2); });
  ops.add("linspace", linspace);
  ops.add("eye eye.m", eye);
  ops.add("clone lift_fresh_copy _to_copy prims.convert_element_type.default",
          [](const Args& a) { return a.is_tensor(0) ? a.tensor(0) : a.value(0, a.dtype()); });
}

}  // namespace kiln::aten
