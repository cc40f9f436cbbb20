// Kiln's own kernels serve float32 and the 16-bit floats. Other types go to PyTorch.
#include "targets/cpu/select.h"

#include "base/cpu_levels.h"
#include "select/attention.h"
#include "select/convolution.h"
#include "select/products.h"
#include "select/sorting.h"
#include "targets/cpu/attention.h"

namespace kiln::cpu {
namespace {

using ir::Heavy;
using ir::Role;
using ir::Term;
using select::Attention;
using select::HeavyOp;
using select::Results;

bool multiplies_itself(const HeavyOp& op) {
  const bool library_is_faster =
      op.dtype() == DType::kBF16 && !op.purpose().is_for_package && multiplies_bfloat16();
  return math_type(op.dtype()) == DType::kF32 && !library_is_faster;
}

Term matrix_product(const HeavyOp& op) {
  if (multiplies_itself(op)) return as_product(op);
  return has_vector(op) ? as_reduction(op) : by_library(op, op.pytorch_call(), op.shape());
}

Results convolution(const HeavyOp& op) {
  if (multiplies_itself(op)) return convolve_by_products(op, false);
  require_image(op, Role::kInput);
  return convolve_by_library(op, true);
}

Results convolution_backward(const HeavyOp& op) {
  if (multiplies_itself(op)) return convolve_backward_by_products(op);
  require_image(op, Role::kGradient);
  return convolve_backward_by_library(op);
}

Argument widened(Term x) { return select::contiguous_operand(widen(x)); }

// Gives the operand in float32, with a last stride of 1 unless it is the log-sum-exp.
Argument heads(const HeavyOp& op, Role role) {
  const Term x = op.tensor(role);
  const bool serves =
      x->dtype == DType::kF32 && (op.eager_strides(role).back().is(1) || x->rank() == 3);
  return serves ? as_in_eager(op, role) : widened(x);
}

// Gives the mask in memory, broadcast to the scores.
Argument spread_mask(const HeavyOp& op, const Attention& own) {
  Argument mask = heads(op, Role::kMask);
  Layout& layout = mask.layout.value();
  Exprs strides(own.scores.size(), op.number(0));
  for (int dim = -own.mask->rank(); dim < 0; ++dim) {
    if (!own.mask->shape.end()[dim].is(1)) strides.end()[dim] = layout.strides.end()[dim];
  }
  layout = {own.scores, strides, layout.offset};
  return mask;
}

// The results are float32, and laid out as in eager if that has the last stride 1.
select::ResultTypes attention_types(const HeavyOp& op) {
  select::ResultTypes types;
  for (size_t k = 0; k < op.result_count(); ++k) {
    select::TensorType type = op.result(k);
    type.dtype = DType::kF32;
    if (type.layout.sizes.size() == 4 && !type.layout.strides.back().is(1))
      type.layout.strides = contiguous_strides(type.layout.sizes);
    types.emplace_back(std::move(type));
  }
  return types;
}

Results attention(const HeavyOp& op) {
  Attention own(op);
  if (!multiplies_itself(op) || own.query->shape[3]->hint > kWidestHead)
    throw ir::Unsupported{"PyTorch's library serves this type, or heads so wide"};
  std::vector<Argument> tensors{heads(op, Role::kQuery), heads(op, Role::kKey),
                                heads(op, Role::kValue),
                                own.mask != nullptr ? spread_mask(op, own) : Argument()};
  if (op.kind() == Heavy::kAttentionBackward) {
    tensors.insert(tensors.end(), {heads(op, Role::kOutput), heads(op, Role::kLogSum),
                                   heads(op, Role::kGradient)});
  } else if (own.undo_repeats()) {
    tensors[1] = widened(own.key);
    tensors[2] = widened(own.value);
  }
  const std::vector<ir::Value> values =
      own.call_kernel(op, std::move(tensors), attention_types(op));
  return {values.begin(), values.end()};
}

}  // namespace

Results choose(const HeavyOp& op) {
  switch (op.kind()) {
    case Heavy::kMatrixProduct:
      return matrix_product(op);
    case Heavy::kConvolution:
      return convolution(op);
    case Heavy::kConvolutionBackward:
      return convolution_backward(op);
    case Heavy::kAttention:
    case Heavy::kAttentionBackward:
      return attention(op);
    case Heavy::kSort:
      return sort_by_kernel(op, sym::kInfinity);
    default:
      throw ir::Unsupported{"a CPU has no kernel for it"};
  }
}

}  // namespace kiln::cpu
