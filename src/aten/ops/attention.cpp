// Fused attention is a kernel of Kiln's own on a CPU. For a GPU, see aten/gpu_attention.cpp.
#include "aten/attention.h"

#include "aten/compose.h"
#include "ir/kernel_calls.h"

namespace kiln::aten {
namespace {

// On the emulator, these two stand in for cuDNN's.
constexpr AttentionForm kForCpu{
    .query = 0, .mask = 5, .dropout = 3, .scale = 6, .plans_each_shape = true};
constexpr AttentionForm kBackwardForCpu{
    .query = 1, .mask = 8, .dropout = 6, .scale = 9, .plans_each_shape = true};
constexpr AttentionForm kFlash{
    .query = 0, .mask = AttentionForm::kAbsent, .dropout = 3, .scale = 6};
constexpr AttentionForm kEfficient{.query = 0, .mask = 3, .dropout = 5, .scale = 7};
constexpr AttentionForm kCudnn{
    .query = 0, .mask = 3, .dropout = 5, .scale = 8, .plans_each_shape = true};
constexpr AttentionForm kCudnnBackward{
    .query = 1, .mask = 8, .dropout = 13, .scale = 15, .plans_each_shape = true};

Argument widened(Term x) { return contiguous_operand(widen(x)); }

// With a layout whose last stride is 1, unless it is the log-sum-exp.
Argument heads(const Args& a, size_t i) {
  const Term x = a.tensor(i);
  const Layout& layout = a.importer().layout(a.at(i).number);
  const bool serves = x->dtype == DType::kF32 && (layout.strides.back().is(1) || x->rank() == 3);
  return serves ? as_in_eager(a, i) : widened(x);
}

std::vector<Argument> operands(const Args& a, const Attention& own, AttentionForm form) {
  if (!a.multiplies_itself() || own.query->shape[3]->hint > ir::attention::kWidestHead)
    throw Unsupported{"PyTorch's library serves this type, or heads so wide"};
  return {heads(a, form.query), heads(a, form.query + 1), heads(a, form.query + 2),
          own.mask != nullptr ? own.spread_mask(heads(a, form.mask)) : Argument()};
}

// As eager lays them out, if that has the last stride 1.
Results emit(const Args& a, Call call) {
  ResultTypes types;
  for (size_t k = 0; k < a.result_count(); ++k) {
    TensorType type = a.result(k);
    type.dtype = DType::kF32;
    if (type.layout.sizes.size() == 4 && !type.layout.strides.back().is(1))
      type.layout.strides = contiguous_strides(type.layout.sizes);
    types.emplace_back(std::move(type));
  }
  const std::vector<ir::Value> values = a.importer().emit_call(std::move(call), types);
  return {values.begin(), values.end()};
}

Results forward(const Args& a) {
  if (a.targets_gpu()) return attend_on_gpu(a, kForCpu);
  Attention own(a, kForCpu);
  std::vector<Argument> tensors = operands(a, own, kForCpu);
  if (own.undo_repeats()) {
    tensors[1] = widened(own.key);
    tensors[2] = widened(own.value);
  }
  return emit(a, own.call(ir::attention::kForward, std::move(tensors)));
}

Results backward(const Args& a) {
  if (a.targets_gpu()) return attend_backward_on_gpu(a, kBackwardForCpu);
  const Attention own(a, kBackwardForCpu);
  std::vector<Argument> tensors = operands(a, own, kBackwardForCpu);
  tensors.insert(tensors.end(), {heads(a, 4), heads(a, 5), heads(a, 0)});
  return emit(a, own.call(ir::attention::kBackward, std::move(tensors)));
}

Results flash(const Args& a) {
  if (a.flag(kFlash.dropout + 1) && a.tensor(0)->shape.end()[-2] != a.tensor(1)->shape.end()[-2])
    throw Unsupported{"its causal mask ends at the last key"};
  return attend_on_gpu(a, kFlash);
}

}  // namespace

void add_attention(Registry& ops) {
  ops.add_partial("_scaled_dot_product_flash_attention_for_cpu", forward);
  ops.add("_scaled_dot_product_flash_attention_for_cpu_backward", backward);
  ops.add_partial("_scaled_dot_product_flash_attention", flash);
  ops.add_partial("_scaled_dot_product_efficient_attention",
                  [](const Args& a) { return attend_on_gpu(a, kEfficient); });
  ops.add_partial("_scaled_dot_product_cudnn_attention",
                  [](const Args& a) { return attend_on_gpu(a, kCudnn); });
  ops.add("_scaled_dot_product_cudnn_attention_backward",
          [](const Args& a) { return attend_backward_on_gpu(a, kCudnnBackward); });
  for (const char* kind :
       {"flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"}) {
    // What follows the result and its log-sum-exp only describes dropout, for the backward op.
    ops.add_library(cat("_scaled_dot_product_", kind), 2);
    ops.add_library(cat("_scaled_dot_product_", kind, "_backward"), 4);
  }
}

}  // namespace kiln::aten
