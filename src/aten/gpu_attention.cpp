// PyTorch's fused kernels are the fastest for many queries. Kiln attends by itself where there is
// little to do, as in decoding, and in packages, to spare them libtorch.
#include <algorithm>

#include "aten/attention.h"
#include "aten/compose.h"
#include "ir/kernel_calls.h"

namespace kiln::aten {
namespace {

constexpr int64_t kFewQueries = 4;
// Reductions read the keys again for each query of a group, which only so much work can afford.
constexpr int64_t kMostRepeatedWork = 1 << 26;
// Multiply-adds, up to which starting a library's kernel takes longer than it saves.
constexpr int64_t kMostQuickWork = 1 << 26;
constexpr int64_t kInAChunk = 8;

// Of [batch, key heads, group, queries, keys, width].
constexpr int kQueries = 3;
constexpr int kKeys = 4;
constexpr int kWidth = 5;

Term weights_of(const Attention& own, Term scores) {
  scores = scores * own.scale;
  if (own.mask != nullptr)
    scores = scores + reshape(broadcast(widen(own.mask), own.scores), scores->shape);
  if (own.is_causal)
    scores = where(le(positions(scores, kKeys), positions(scores, kQueries)), scores, -kInf);
  // A query that sees no key gives zeros.
  const Term highest = reduce(Reducer::kMax, scores, {kKeys});
  const Term powers = exp(scores - where(eq(highest, -kInf), 0, highest));
  const Term total = sum(powers, {kKeys});
  return powers / where(eq(total, 0), 1, total);
}

Term spelled_out(const Args& a, const Attention& own, bool has_few_queries) {
  const Shape& keys = own.key->shape;
  if (own.value->shape != keys) throw Unsupported{"its keys and values may differ in length"};
  const Expr one = a.number(1);
  const auto multiply = [&](Term left, Term right, int dim) {
    return has_few_queries ? sum(left * right, {dim}) : ir::product(left, right, {dim});
  };
  const auto shared = [&](Term x) {
    return reshape(widen(x), {keys[0], keys[1], one, one, keys[2], keys[3]});
  };
  const Term query = reshape(
      widen(own.query), {keys[0], keys[1], own.scores[1] / keys[1], own.scores[2], one, keys[3]});
  const Term weights = weights_of(own, multiply(query, shared(own.key), kWidth));
  return reshape(multiply(weights, shared(own.value), kKeys), a.shape());
}

bool has_aligned_rows(const Layout& layout) {
  const auto is_aligned = [](Expr e) { return sym::is_multiple(e, kInAChunk); };
  return layout.strides.back().is(1) && is_aligned(layout.offset) &&
         std::ranges::all_of(std::span(layout.strides).first(3), is_aligned);
}

Argument heads(const Args& a, size_t i, Term x) {
  if (ir::Value{x} != ir::Value{a.tensor(i)}) return contiguous_operand(x);
  const Argument operand = as_in_eager(a, i);
  const bool is_aligned = !a.importer().graph().nodes()[operand.number]->unaligned &&
                          has_aligned_rows(operand.layout.value());
  return is_aligned ? operand : contiguous_operand(x);
}

Term in_one_kernel(const Args& a, const Attention& own, AttentionForm form) {
  Argument mask;
  if (own.mask != nullptr) {
    mask = as_in_eager(a, form.mask);
    mask = own.spread_mask(mask.layout.value().strides.back().is(1) ? mask
                                                                    : contiguous_operand(own.mask));
  }
  TensorType type = a.result();
  if (!has_aligned_rows(type.layout)) type.layout.strides = contiguous_strides(type.layout.sizes);
  return a.importer().emit_call(
      own.call(ir::attention::kForward,
               {heads(a, form.query, own.query), heads(a, form.query + 1, own.key),
                heads(a, form.query + 2, own.value), mask}),
      {type})[0];
}

}  // namespace

Term attend_on_gpu(const Args& a, AttentionForm form) {
  const Settings& settings = a.settings();
  if (!settings.is_inference || math_type(a.dtype()) != DType::kF32)
    throw Unsupported{"PyTorch's library serves training, and this type"};
  Attention own(a, form);
  own.undo_repeats();
  const int64_t width = own.query->shape[3]->hint;
  const bool reads_keys_once = own.key->shape[1] == own.scores[1] && own.scores[2].is(1);
  if (own.scores[2]->hi <= kFewQueries &&
      (reads_keys_once ||
       element_count(a.context(), own.scores)->hint * width <= kMostRepeatedWork))
    return spelled_out(a, own, true);
  const bool has_fitting_mask =
      own.mask == nullptr || own.mask->dtype == a.dtype() || own.mask->dtype == DType::kF32;
  const bool fits_kernel = is_half(a.dtype()) && has_fitting_mask && width % (2 * kInAChunk) == 0 &&
                           width <= ir::attention::kWidestHead;
  const bool is_small = element_count(a.context(), own.scores)->hi <= kMostQuickWork / width;
  if (!settings.has_tensor_cores || !(settings.is_for_package || (fits_kernel && is_small)))
    throw Unsupported{"PyTorch's library is faster for so many queries"};
  return fits_kernel ? in_one_kernel(a, own, form) : spelled_out(a, own, false);
}

}  // namespace kiln::aten
