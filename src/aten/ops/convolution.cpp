// Convolutions are Kiln's own products on a CPU, and on a GPU where that pays. The other
// two-dimensional ones go to PyTorch's libraries channels-last, which spares those their own
// transpositions. Either way, the layout pass carries that order through the ops in between.
#include "aten/convolution.h"

#include <algorithm>

#include "aten/compose.h"
#include "aten/pointwise_convolution.h"
#include "ir/target.h"

namespace kiln::aten {
namespace {

void require_image(const Args& a, Term input) {
  if (input->rank() != 4 || !is_float(input->dtype) || input->dtype == DType::kF64 ||
      element_count(input).is(0)) {
    throw Unsupported{"only 2-d convolutions in float32 or narrower run channels-last"};
  }
  a.importer().note_channels_last();
}

// `first` is the position of the stride. A transposed convolution goes from features to an image.
Convolution describe(const Args& a, Term input, Term weight, const Shape& output, size_t first) {
  if (input->dtype != a.dtype() || weight->dtype != a.dtype() || input->rank() != weight->rank() ||
      element_count(input).is(0) || element_count(weight)->lo == 0)
    throw Unsupported{"its operands are empty, or differ in type or rank"};
  a.importer().note_channels_last();
  const size_t rank = input->rank() - 2;
  const bool is_transposed = a.flag(first + 3);
  return {is_transposed ? output : input->shape,
          weight->shape,
          is_transposed ? input->shape : output,
          a.integers(first, rank),
          a.integers(first + 1, rank),
          a.integers(first + 2, rank),
          a.integer(first + 5),
          a.targets_gpu() && a.settings().convolves_in_tf32};
}

Term own_convolution(const Args& a) {
  const Term input = a.tensor(0);
  const Term weight = a.tensor(1);
  const Convolution own = describe(a, input, weight, a.shape(), 3);
  const Term result = a.flag(6) ? own.to_image(input, weight) : own.to_features(input, weight);
  return a.has(2) ? result + along(a.operand(2), 1, input->rank()) : result;
}

Results own_convolution_backward(const Args& a) {
  const Term gradient = a.tensor(0);
  const Term input = a.tensor(1);
  const Term weight = a.tensor(2);
  const Convolution own = describe(a, input, weight, gradient->shape, 4);
  std::vector<int> others = dim_range(0, input->rank());
  others.erase(others.begin() + 1);
  const Term for_bias = sum(widen(gradient), others);
  if (a.flag(7))
    return {own.to_features(gradient, weight), own.to_weight(input, gradient), for_bias};
  return {own.to_image(gradient, weight), own.to_weight(gradient, input), for_bias};
}

// In microseconds, from a Hopper GPU's rates. cuDNN multiplies faster, but leaves the norm or the
// activation that follows to another kernel.
bool beats_cudnn(const Args& a) {
  constexpr double kMemoryBytes = 3.5e6;
  constexpr double kCacheBytes = 5.5e6;
  constexpr double kCudnnMultiplyAdds = 275e6;
  constexpr double kDepthOfOneBlock = 250;
  constexpr double kLaunch = 2;
  constexpr double kTile = 128;
  const auto count = [&](const Shape& shape) {
    return static_cast<double>(element_count(a.context(), shape)->hint);
  };
  const double features = count({a.shape()[1]});
  const double depth = count(a.tensor(1)->shape) / features;
  const double results = count(a.shape());
  const double bytes = bytes_of(a.dtype());
  const double streaming = (count(a.tensor(0)->shape) + results) * bytes / kMemoryBytes;
  const double fetching =
      results * depth * bytes * (1 / kTile + 1 / std::min(features, kTile)) / kCacheBytes;
  const double following = 2 * results * bytes / kMemoryBytes + kLaunch;
  return std::max({streaming, fetching, depth / kDepthOfOneBlock}) <
         std::max({streaming, results * depth / kCudnnMultiplyAdds, 2 * kLaunch}) + following;
}

bool is_own_on_gpu(const Args& a) {
  constexpr int64_t kMostColours = 4;
  if (!a.targets_gpu() || math_type(a.dtype()) != DType::kF32) return false;
  const Settings& settings = a.settings();
  const Shape& weight = a.tensor(1)->shape;
  const int64_t groups = a.integer(8);
  const bool is_plain = weight.size() == 4 && !a.flag(6);
  const bool is_depthwise = groups > 1 && weight[0].is(groups) && weight[1].is(1);
  if (is_plain && is_depthwise && weight.back()->hi <= kWidestWindow) return true;
  if (!settings.has_tensor_cores) return false;
  if (settings.is_inference && settings.is_for_package) return true;
  if (!is_plain || groups != 1 || !is_half(a.dtype())) return false;
  // In training, a batch norm's statistics could not join the kernel. But cuDNN is slow on an
  // image's few channels, which it first pads.
  return settings.is_inference ? beats_cudnn(a) : weight[1]->hi <= kMostColours;
}

Term convolution(const Args& a) {
  if (a.multiplies_itself() || is_own_on_gpu(a)) return own_convolution(a);
  const Term input = a.tensor(0);
  require_image(a, input);
  const auto with_bias = [&](Term x) {
    return a.has(2) ? widen(x) + along(a.operand(2), 1, 4) : x;
  };
  if (is_pointwise(a, input, a.tensor(1), 3))
    return with_bias(pointwise_features(a, input, a.tensor(1)));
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
  return adds_bias ? with_bias(result) : result;
}

Results convolution_backward(const Args& a) {
  if (a.multiplies_itself()) return own_convolution_backward(a);
  const Term gradient = a.tensor(0);
  require_image(a, gradient);
  // The bias's gradient is a plain sum, which fuses with whatever made the gradient.
  const Term for_bias = sum(widen(gradient), {0, 2, 3});
  if (is_pointwise(a, a.tensor(1), a.tensor(2), 4))
    return {pointwise_image(a, gradient, a.tensor(2)), pointwise_weight(a, gradient, a.tensor(1)),
            for_bias};
  Call call = a.call();
  call.borrows = true;
  for (size_t i = 0; i < 3; ++i) call.arguments[i] = channels_last(a.tensor(i));
  std::vector<Argument>& wanted = call.arguments[10].items;
  wanted[2].expr = a.number(0);
  ResultTypes types(3);
  for (size_t k = 0; k < 2; ++k) {
    if (!wanted[k].expr.is(0)) types[k] = library_result(gradient, a.shape(k), kChannelsLast);
  }
  const std::vector<ir::Value> results = a.importer().emit_call(std::move(call), types);
  return {results[0], results[1], for_bias};
}

}  // namespace

void add_convolution(Registry& ops) {
  ops.add("convolution", convolution);
  ops.add("convolution_backward", convolution_backward);
  ops.add_library("convolution convolution_backward");
}

}  // namespace kiln::aten
