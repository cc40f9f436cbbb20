// Elementary functions and rounding.
#include <cmath>
#include <numbers>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

Term log_add_exp(const Args& a, bool base_two) {
  const Term x = a.operand(0);
  const Term y = a.operand(1);
  const Term tail = log1p(ir::apply(base_two ? Op::kExp2 : Op::kExp, {-abs(x - y)}));
  const Term total = maximum(x, y) + (base_two ? tail * std::numbers::log2e : tail);
  return where(eq(x, y) & eq(abs(x), kInf), x, total);
}

Term x_times_log(const Args& a, Op logarithm) {
  const Term x = a.operand(0);
  const Term y = a.operand(1);
  return where(is_nan(y), y, where(eq(x, 0), 0, x * ir::apply(logarithm, {y})));
}

Term round_decimals(const Args& a) {
  const Term x = a.operand(0);
  const double scale = std::pow(10.0, std::abs(a.real(1)));
  if (a.real(1) < 0) return ir::apply(Op::kRint, {x / scale}) * scale;
  return ir::apply(Op::kRint, {x * scale}) / scale;
}

}  // namespace

void add_math(Registry& ops) {
  for (const Op op : {Op::kSqrt,  Op::kRsqrt, Op::kExp,   Op::kExp2, Op::kExpm1, Op::kLog,
                      Op::kLog2,  Op::kLog10, Op::kLog1p, Op::kSin,  Op::kCos,   Op::kTan,
                      Op::kAsin,  Op::kAcos,  Op::kAtan,  Op::kSinh, Op::kCosh,  Op::kTanh,
                      Op::kAsinh, Op::kAcosh, Op::kAtanh, Op::kErf,  Op::kErfc,  Op::kLgamma}) {
    ops.add(traits(op).name, [op](const Args& a) { return ir::apply(op, {a.operand(0)}); });
  }
  for (const auto& [names, op] : {std::pair{"floor", Op::kFloor},
                                  {"ceil", Op::kCeil},
                                  {"trunc", Op::kTrunc},
                                  {"round", Op::kRint}}) {
    ops.add(names, [op = op](const Args& a) {
      return is_float(a.dtype()) ? ir::apply(op, {a.operand(0)}) : a.tensor(0);
    });
  }
  for (const auto& [names, op] : {std::pair{"atan2", Op::kAtan2},
                                  {"hypot", Op::kHypot},
                                  {"copysign.Tensor copysign.Scalar", Op::kCopysign}}) {
    ops.add(names,
            [op = op](const Args& a) { return ir::apply(op, {a.operand(0), a.operand(1)}); });
  }
  ops.add("nextafter", [](const Args& a) {
    return ir::apply(Op::kNextafter, {a.value(0, a.dtype()), a.value(1, a.dtype())});
  });
  ops.add("round.decimals", round_decimals);
  ops.add("frac",
          [](const Args& a) { return a.operand(0) - ir::apply(Op::kTrunc, {a.operand(0)}); });
  ops.add("deg2rad", [](const Args& a) { return a.operand(0) * (std::numbers::pi / 180); });
  ops.add("rad2deg", [](const Args& a) { return a.operand(0) * (180 / std::numbers::pi); });
  ops.add("sinc", [](const Args& a) {
    const Term angle = a.operand(0) * std::numbers::pi;
    return where(eq(angle, 0), 1, ir::apply(Op::kSin, {angle}) / angle);
  });
  ops.add("logaddexp", [](const Args& a) { return log_add_exp(a, false); });
  ops.add("logaddexp2", [](const Args& a) { return log_add_exp(a, true); });
  ops.add("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other",
          [](const Args& a) { return x_times_log(a, Op::kLog); });
  ops.add("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar",
          [](const Args& a) { return x_times_log(a, Op::kLog1p); });
  ops.add("special_entr", [](const Args& a) {
    const Term x = a.operand(0);
    return where(lt(x, 0), -kInf, where(eq(x, 0), 0, -x * log(x)));
  });
}

}  // namespace kiln::aten
