// Sums, products, quotients and powers.
#include <cmath>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

// Eager rounds an operand to the result's type, except for some single numbers, which reach
// 16-bit kernels as float32.
Term unrounded_if_single(const Args& a, size_t i) {
  const Term x = a.is_tensor(i) ? a.importer().value(a.at(i).number) : Term();
  const bool is_single = x == nullptr || (x->rank() == 0 && x->device.is_host());
  return is_single && (i == 1 || a.rules().keeps_numbers_unrounded) ? a.parameter(i) : a.operand(i);
}

Term summand(const Args& a, size_t i) {
  return a.rules().keeps_numbers_unrounded ? unrounded_if_single(a, i) : a.operand(i);
}

Term add_scaled(const Args& a, Term x, Term y, bool subtracts) {
  if (x->dtype == DType::kBool) return x | (a.has(2) ? y & a.parameter(2) : y);
  if (!a.has(2) || a.equals(2, 1)) return subtracts ? x - y : x + y;
  const Term scale = a.rules().keeps_numbers_unrounded ? a.parameter(2) : a.operand(2);
  const Term alpha = subtracts ? -scale : scale;
  return is_float(x->dtype) ? ir::apply(Op::kFma, {alpha, y, x}) : x + alpha * y;
}

Term multiply(Term x, Term y) { return x->dtype == DType::kBool ? x & y : x * y; }

Term reciprocal(Term x) {
  if (x->prim != ir::Prim::kConstant || x->dtype != DType::kF32) return 1 / x;
  const float inverse = 1 / static_cast<float>(x->scalar.real());
  return ir::constant(*x->graph, x->dtype, x->device, ir::Scalar::of_real(x->dtype, inverse),
                      x->shape);
}

Term divide(const Args& a, const std::string& mode) {
  const Term x = unrounded_if_single(a, 0);
  const Term y = unrounded_if_single(a, 1);
  if (mode == "floor") return floor_divide(x, y);
  if (!is_float(x->dtype)) return x / y;
  const Term quotient =
      a.rules().divides_by_reciprocal && !a.is_tensor(1) ? x * reciprocal(y) : x / y;
  if (mode != "trunc") return quotient;
  return ir::apply(Op::kTrunc, {a.is_tensor(1) ? widen(cast(quotient, a.dtype())) : quotient});
}

Term remainder(const Args& a) {
  const Term y = a.operand(1);
  const Term rest = ir::apply(Op::kFmod, {a.operand(0), y});
  return where(signs_differ(rest, y), rest + y, rest);
}

Term power(const Args& a) {
  const Term x = a.operand(0);
  const auto rounded = [&](Term y) { return widen(cast(y, a.dtype())); };
  if (a.is_tensor(0) && !is_float(x->dtype) && !a.is_tensor(1) && a.real(1) < 0) {
    throw Unsupported{"eager raises for an integer to a negative power"};
  }
  if (a.equals(1, 0)) return a.constant(a.dtype(), 1, a.shape());
  if (a.equals(1, 1)) return x;
  if (a.equals(1, 2)) return multiply(x, x);
  if (a.equals(1, 3)) return multiply(rounded(multiply(x, x)), x);
  if (a.equals(1, 0.5)) return sqrt(x);
  if (a.equals(1, -0.5)) return rsqrt(x);
  if (a.equals(1, -1)) return 1 / x;
  if (a.equals(1, -2)) return 1 / rounded(x * x);
  return ir::apply(Op::kPow, {x, a.operand(1)});
}

Term lerp(const Args& a) {
  const Term start = a.operand(0);
  const Term end = a.operand(1);
  const Term weight = a.is_tensor(2) ? a.operand(2) : a.parameter(2);
  // Starting from the nearer end keeps both ends exact.
  const Term is_near_start = lt(abs(weight), 0.5);
  return ir::apply(Op::kFma, {where(is_near_start, weight, weight - 1), end - start,
                              where(is_near_start, start, end)});
}

Term add_scaled_product(const Args& a, bool divides) {
  const Term scale = a.has(3) ? a.parameter(3) : a.constant(math_type(a.dtype()), 1);
  const Term x = a.operand(1);
  const Term y = a.operand(2);
  if (a.rules().fuses_scaled_sums && is_float(x->dtype)) {
    return ir::apply(Op::kFma, {scale, divides ? x / y : x * y, a.operand(0)});
  }
  return a.operand(0) + (divides ? scale * x / y : scale * x * y);
}

}  // namespace

void add_arithmetic(Registry& ops) {
  ops.add("add.Tensor add.Scalar",
          [](const Args& a) { return add_scaled(a, summand(a, 0), summand(a, 1), false); });
  ops.add("sub.Tensor sub.Scalar",
          [](const Args& a) { return add_scaled(a, summand(a, 0), summand(a, 1), true); });
  ops.add("rsub.Tensor rsub.Scalar",
          [](const Args& a) { return add_scaled(a, summand(a, 1), summand(a, 0), true); });
  ops.add("mul.Tensor mul.Scalar", [](const Args& a) {
    return multiply(unrounded_if_single(a, 0), unrounded_if_single(a, 1));
  });
  ops.add(
      "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor true_divide.Scalar",
      [](const Args& a) { return divide(a, a.text(2)); });
  ops.add("floor_divide floor_divide.Scalar", [](const Args& a) { return divide(a, "floor"); });
  ops.add("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", remainder);
  ops.add("fmod.Tensor fmod.Scalar",
          [](const Args& a) { return ir::apply(Op::kFmod, {a.operand(0), a.operand(1)}); });
  ops.add("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", power);
  ops.add("prims.fma.default", [](const Args& a) {
    return ir::apply(Op::kFma, {a.parameter(0), a.parameter(1), a.parameter(2)});
  });
  ops.add("neg", [](const Args& a) { return -a.operand(0); });
  ops.add("abs", [](const Args& a) { return abs(a.operand(0)); });
  ops.add("sign sgn", [](const Args& a) { return sign(a.operand(0)); });
  ops.add("reciprocal", [](const Args& a) { return 1 / a.operand(0); });
  ops.add("lerp.Scalar lerp.Tensor", lerp);
  ops.add("addcmul", [](const Args& a) { return add_scaled_product(a, false); });
  ops.add("addcdiv", [](const Args& a) { return add_scaled_product(a, true); });
}

}  // namespace kiln::aten
