// Two-dimensional convolutions go to PyTorch's libraries channels-last, which spares those their
// own transpositions. The layout pass then carries that order through the ops in between.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

constexpr std::array kChannelsLast{0, 2, 3, 1};

Argument channels_last(Term x) {
  return library_operand(x, dense_strides(x->shape, kChannelsLast));
}

void require_image(const Args& a, Term input) {
  if (input->rank() != 4 || !is_float(input->dtype) || input->dtype == DType::kF64 ||
      element_count(input).is(0)) {
    throw Unsupported{"only 2-d convolutions in float32 or narrower run channels-last"};
  }
  a.importer().note_channels_last();
}

Term convolution(const Args& a) {
  const Term input = a.tensor(0);
  require_image(a, input);
  Call call = a.call();
  call.borrows = true;
  call.arguments[0] = channels_last(input);
  call.arguments[1] = channels_last(a.tensor(1));
  // On a GPU the bias is a kernel of its own, which may as well be the next fused one.
  const bool adds_bias = a.has(2) && a.targets_gpu();
  if (a.has(2))
    call.arguments[2] = adds_bias ? Argument() : a.importer().in_memory(a.at(2).number, false);
  const Term result =
      a.importer().emit_call(std::move(call), {library_result(input, a.shape(), kChannelsLast)})[0];
  return adds_bias ? widen(result) + along(a.operand(2), 1, 4) : result;
}

Results convolution_backward(const Args& a) {
  const Term gradient = a.tensor(0);
  require_image(a, gradient);
  Call call = a.call();
  call.borrows = true;
  for (size_t i = 0; i < 3; ++i) call.arguments[i] = channels_last(a.tensor(i));
  // The bias's gradient is a plain sum, which fuses with whatever made the gradient.
  std::vector<Argument>& wanted = call.arguments[10].items;
  wanted[2].expr = a.number(0);
  ResultTypes types(3);
  for (size_t k = 0; k < 2; ++k) {
    if (!wanted[k].expr.is(0)) types[k] = library_result(gradient, a.shape(k), kChannelsLast);
  }
  const std::vector<ir::Value> results = a.importer().emit_call(std::move(call), types);
  return {results[0], results[1], sum(widen(gradient), {0, 2, 3})};
}

}  // namespace

void add_convolution(Registry& ops) {
  ops.add("convolution", convolution);
  ops.add("convolution_backward", convolution_backward);
  ops.add_library("convolution convolution_backward");
}

}  // namespace kiln::aten
