// Activation functions and their gradients. A backward op takes the gradient first.
#include <numbers>

#include "aten/compose.h"

namespace kiln::aten {
namespace {

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Term gelu_tanh(Term x) { return tanh(kSqrtTwoOverPi * (x + kGeluCubic * (x * x * x))); }
Term gelu_erf(Term x) { return ir::apply(Op::kErf, {x * kSqrtHalf}); }

Term gelu(const Args& a) {
  const Term x = a.operand(0);
  return x * 0.5 * (1 + (a.text(1) == "tanh" ? gelu_tanh(x) : gelu_erf(x)));
}

Term gelu_backward(const Args& a) {
  const Term x = a.operand(1);
  if (a.text(2) != "tanh") {
    const Term density = exp(-0.5 * x * x) * (kSqrtTwoOverPi / 2);
    return a.operand(0) * (0.5 * (1 + gelu_erf(x)) + x * density);
  }
  const Term t = gelu_tanh(x);
  const Term inner_slope = kSqrtTwoOverPi * (1 + 3 * kGeluCubic * square(x));
  return a.operand(0) * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope);
}

Term elu(Term x, ir::Operand negative_scale, ir::Operand positive_scale, ir::Operand input_scale) {
  return where(le(x, 0), ir::apply(Op::kExpm1, {x * input_scale}) * negative_scale,
               x * positive_scale);
}

Term elu_backward(const Args& a) {
  const Term x = a.operand(5);
  const Term scale = a.parameter(2);
  const Term negative_scale = a.parameter(1) * scale;
  const Term input_scale = a.parameter(3);
  const Term slope = a.flag(4) ? x + negative_scale : negative_scale * exp(x * input_scale);
  return a.operand(0) * where(le(x, 0), input_scale * slope, scale);
}

Term softplus(const Args& a) {
  const Term scaled = a.operand(0) * a.parameter(1);
  return where(gt(scaled, a.parameter(2)), a.operand(0), log1p(exp(scaled)) / a.parameter(1));
}

Term softplus_backward(const Args& a) {
  const Term scaled = a.operand(1) * a.parameter(2);
  const Term z = exp(scaled);
  return where(gt(scaled, a.parameter(3)), a.operand(0), a.operand(0) * z / (z + 1));
}

Term mish_backward(const Args& a) {
  const Term x = a.operand(1);
  const Term t = tanh(log1p(exp(x)));
  return a.operand(0) * (t + x * sigmoid(x) * (1 - t * t));
}

Term logit(const Args& a) {
  Term x = a.operand(0);
  if (a.has(1) && a.real(1) >= 0) {
    const Term lo = a.parameter(1);
    x = where(lt(x, lo), lo, where(gt(x, 1 - lo), 1 - lo, x));
  }
  return log(x / (1 - x));
}

Term logit_backward(const Args& a) {
  const Term x = a.operand(1);
  const Term slope = a.operand(0) / (x * (1 - x));
  if (!a.has(2) || a.real(2) < 0) return where(lt(x, 0) | gt(x, 1), kNaN, slope);
  return where(lt(x, a.parameter(2)) | gt(x, 1 - a.parameter(2)), 0, slope);
}

std::pair<Term, Term> halves(Term x, int dim) {
  const Expr half = x->shape[dim] / 2;
  return {slice(x, dim, half * 0, half), slice(x, dim, half, half)};
}

Term glu_backward(const Args& a) {
  const int dim = a.dim(2, a.tensor(1)->rank());
  const auto [x, gate] = halves(a.operand(1), dim);
  const Term open = sigmoid(gate);
  return ir::concat({open * a.operand(0), (1 - open) * open * a.operand(0) * x}, dim);
}

Results log_sigmoid(const Args& a) {
  const Term x = a.operand(0);
  const Term decay = exp(-abs(x));
  // Only eager's CPU kernel fills the second result, and the backward op here does not read it.
  const bool keeps_decay = a.shape(1) == x->shape;
  return {minimum(0, x) - log1p(decay),
          keeps_decay ? decay : a.constant(a.dtype(1), 0, a.shape(1))};
}

Term log_sigmoid_backward(const Args& a) {
  const Term x = a.operand(1);
  const Term decay = exp(-abs(x));
  const Term part = decay / (1 + decay);
  return a.operand(0) * where(lt(x, 0), 1 - part, part);
}

Term within(Term x, Term limit) { return ge(x, -limit) & le(x, limit); }

}  // namespace

void add_activations(Registry& ops) {
  ops.add("relu", [](const Args& a) { return maximum(0, a.operand(0)); });
  ops.add("threshold", [](const Args& a) {
    return where(le(a.operand(0), a.parameter(1)), a.operand(2), a.operand(0));
  });
  ops.add("threshold_backward",
          [](const Args& a) { return where(le(a.operand(1), a.parameter(2)), 0, a.operand(0)); });
  ops.add("hardtanh_backward", [](const Args& a) {
    return where(le(a.operand(1), a.parameter(2)) | ge(a.operand(1), a.parameter(3)), 0,
                 a.operand(0));
  });
  ops.add("leaky_relu _prelu_kernel", [](const Args& a) {
    return where(gt(a.operand(0), 0), a.operand(0), a.operand(0) * a.parameter(1));
  });
  ops.add("leaky_relu_backward", [](const Args& a) {
    return where(gt(a.operand(1), 0), a.operand(0), a.operand(0) * a.parameter(2));
  });
  ops.add("_prelu_kernel_backward", [](const Args& a) -> Results {
    const Term is_positive = gt(a.operand(1), 0);
    return {where(is_positive, a.operand(0), a.operand(2) * a.operand(0)),
            where(is_positive, 0, a.operand(1) * a.operand(0))};
  });
  ops.add("sigmoid", [](const Args& a) { return sigmoid(a.operand(0)); });
  ops.add("sigmoid_backward",
          [](const Args& a) { return a.operand(0) * (1 - a.operand(1)) * a.operand(1); });
  ops.add("tanh_backward", [](const Args& a) {
    return a.operand(0) * ir::apply(Op::kFma, {-a.operand(1), a.operand(1), 1});
  });
  ops.add("silu", [](const Args& a) { return a.operand(0) / (1 + exp(-a.operand(0))); });
  ops.add("silu_backward", [](const Args& a) {
    const Term s = sigmoid(a.operand(1));
    return a.operand(0) * s * (1 + a.operand(1) * (1 - s));
  });
  ops.add("gelu", gelu);
  ops.add("gelu_backward", gelu_backward);
  ops.add("elu", [](const Args& a) {
    return elu(a.operand(0), a.parameter(1) * a.parameter(2), a.parameter(2), a.parameter(3));
  });
  ops.add("celu",
          [](const Args& a) { return elu(a.operand(0), a.parameter(1), 1, 1 / a.real(1)); });
  ops.add("elu_backward", elu_backward);
  ops.add("softplus", softplus);
  ops.add("softplus_backward", softplus_backward);
  ops.add("mish", [](const Args& a) { return a.operand(0) * tanh(log1p(exp(a.operand(0)))); });
  ops.add("mish_backward", mish_backward);
  ops.add("hardsigmoid", [](const Args& a) { return clamp(a.operand(0) + 3, 0, 6) / 6; });
  ops.add("hardsigmoid_backward", [](const Args& a) {
    return where(lt(abs(a.operand(1)), 3), a.operand(0) * (1.0 / 6), 0);
  });
  ops.add("hardswish",
          [](const Args& a) { return a.operand(0) * clamp(a.operand(0) + 3, 0, 6) / 6; });
  ops.add("hardswish_backward", [](const Args& a) {
    const Term x = a.operand(1);
    return where(le(x, -3), 0, where(lt(x, 3), a.operand(0) * (x / 3 + 0.5), a.operand(0)));
  });
  ops.add("hardshrink",
          [](const Args& a) { return where(within(a.operand(0), a.operand(1)), 0, a.operand(0)); });
  ops.add("softshrink", [](const Args& a) {
    const Term x = a.operand(0);
    return where(within(x, a.operand(1)), 0, x - ir::apply(Op::kCopysign, {a.operand(1), x}));
  });
  ops.add("hardshrink_backward softshrink_backward",
          [](const Args& a) { return where(within(a.operand(1), a.operand(2)), 0, a.operand(0)); });
  ops.add("logit", logit);
  ops.add("logit_backward", logit_backward);
  ops.add("glu", [](const Args& a) {
    const auto [x, gate] = halves(a.operand(0), a.dim(1, a.tensor(0)->rank()));
    return x * sigmoid(gate);
  });
  ops.add("glu_backward", glu_backward);
  ops.add("log_sigmoid_forward", log_sigmoid);
  ops.add("log_sigmoid_backward", log_sigmoid_backward);
  ops.add("native_dropout_backward",
          [](const Args& a) { return a.operand(0) * a.operand(1) * a.parameter(2); });
}

}  // namespace kiln::aten
