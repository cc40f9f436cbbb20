// PyTorch's fused kernels are the fastest for many queries. Kiln attends by itself where there is
// little to do, as in decoding, and in packages, to spare them libtorch. Lengths that vary are kept
// from cuDNN, whose plan for one of them takes as long as many calls.
#include <algorithm>

#include "aten/attention.h"
#include "aten/compose.h"
#include "aten/flash_attention.h"
#include "ir/kernel_calls.h"

namespace kiln::aten {
namespace {

constexpr int64_t kFewQueries = 4;
// Reductions read the keys again for each query of a group, which only so much work can afford.
constexpr int64_t kMostRepeatedWork = 1 << 26;
// Multiply-adds, up to which starting a library's kernel takes longer than it saves.
constexpr int64_t kMostQuickWork = 1 << 26;
// The same where sizes vary, since only Kiln's kernels let one CUDA graph serve them all.
constexpr int64_t kMostVaryingWork = 1 << 28;
// The gradients of wider ones do not fit a thread's registers.
constexpr int64_t kWidestTrainedHead = 128;
constexpr int64_t kInAChunk = 8;
constexpr std::array kRowsOutsideHeads{0, 2, 1, 3};
constexpr std::array kRowForEachKey{0, 1, 3, 2};

// Of a backward op's arguments.
constexpr size_t kResult = 4;
constexpr size_t kLogSum = 5;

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

// A growing cache's two lengths may be different symbols.
Term as_long_as_keys(const Args& a, const Attention& own) {
  const Expr keys = own.key->shape[2];
  const Expr values = own.value->shape[2];
  if (keys == values) return own.value;
  if (values->lo < 1) throw Unsupported{"its values may be fewer than its keys"};
  Exprs map = a.indices(own.key->shape);
  map[2] = sym::min(map[2], values - 1);
  return checked(view(own.value, own.key->shape, std::move(map)),
                 eq(a.index_value(DType::kI64, keys - values), 0));
}

Term spelled_out(const Args& a, const Attention& own, bool has_few_queries) {
  const Shape& keys = own.key->shape;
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
  return reshape(multiply(weights, shared(as_long_as_keys(a, own)), kKeys), a.shape());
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

bool fits_kernel(const Args& a, const Attention& own, int64_t widest) {
  const int64_t width = own.query->shape[3]->hint;
  const bool has_fitting_mask =
      own.mask == nullptr || own.mask->dtype == a.dtype() || own.mask->dtype == DType::kF32;
  return a.settings().has_tensor_cores && is_half(a.dtype()) && has_fitting_mask &&
         width % (2 * kInAChunk) == 0 && width <= widest;
}

bool has_varying_length(const Attention& own) {
  return !own.scores[2].constant() || !own.scores[3].constant();
}

Expr multiply_adds(const Args& a, const Attention& own) {
  return element_count(a.context(), own.scores) * own.query->shape[3];
}

bool prefers_flash(const Args& a, const Attention& own) {
  return a.device().is_cuda() && !a.settings().is_for_package && own.mask == nullptr &&
         (!own.is_causal || own.scores[2] == own.scores[3]) && own.key->shape == own.value->shape &&
         own.query->shape[3]->hint <= kWidestTrainedHead &&
         multiply_adds(a, own)->hint > kMostVaryingWork;
}

// The mask with one element along each dimension that eager has expanded.
Term distinct_mask(const Args& a, const Attention& own, AttentionForm form) {
  const Exprs& strides = a.importer().layout(a.at(form.mask).number).strides;
  Term mask = own.mask;
  for (int dim = 0; dim + 1 < mask->rank(); ++dim) {
    if (strides[dim].is(0) && mask->shape[dim]->lo > 0)
      mask = slice(mask, dim, a.number(0), a.number(1));
  }
  if (mask->rank() == 4) return mask;
  return reshape(mask, {a.number(1), a.number(1), mask->shape[0], mask->shape[1]});
}

// A copy whose rows are whole chunks, broadcast to all heads. Layers with one mask share it.
Argument in_chunks(const Args& a, Term mask) {
  Shape shape = mask->shape;
  shape[3] = sym::ceil_div(shape[3], kInAChunk) * kInAChunk;
  Exprs map = a.indices(shape);
  map[3] = sym::min(map[3], mask->shape[3] - 1);
  Argument operand = contiguous_operand(view(mask, shape, std::move(map)));
  for (int dim = 0; dim < 3; ++dim) {
    if (shape[dim].is(1)) operand.layout.value().strides[dim] = a.number(0);
  }
  return operand;
}

std::vector<Argument> kernel_operands(const Args& a, const Attention& own, AttentionForm form) {
  return {heads(a, form.query, own.query), heads(a, form.query + 1, own.key),
          heads(a, form.query + 2, own.value),
          own.mask != nullptr ? in_chunks(a, distinct_mask(a, own, form)) : Argument()};
}

// Result `k` with these heads, as eager lays it out if a kernel can.
TensorType heads_type(const Args& a, size_t k, Expr count) {
  TensorType type = a.result(k);
  Layout& layout = type.layout;
  if (layout.sizes[1] == count && has_aligned_rows(layout)) return type;
  layout.sizes[1] = count;
  layout.strides = dense_strides(layout.sizes, kRowsOutsideHeads);
  return type;
}

// A float32 for each query.
TensorType per_query(const Args& a, const Attention& own) {
  const Shape shape(own.scores.begin(), own.scores.end() - 1);
  return {DType::kF32, a.device(), {shape, contiguous_strides(shape), a.number(0)}};
}

// These return the result and its log-sum-exp.
std::vector<ir::Value> in_one_kernel(const Args& a, const Attention& own, AttentionForm form) {
  return a.importer().emit_call(own.call(ir::attention::kForward, kernel_operands(a, own, form)),
                                {heads_type(a, 0, own.scores[1]), per_query(a, own)});
}

std::vector<ir::Value> by_flash(const Args& a, const Attention& own, AttentionForm form) {
  return flash_attention(a, own, kernel_operands(a, own, form), per_query(a, own));
}

// The results after the first two describe dropout, of which there is none.
Results with_log_sum(const Args& a, const std::vector<ir::Value>& made) {
  Results results(a.result_count());
  results[0] = made[0];
  for (size_t k = 1; k < results.size(); ++k) {
    if (!a.has_result(k) || a.dtype(k) == DType::kOpaque) continue;
    const bool is_log_sum = k == 1 && !element_count(a.context(), a.shape(k)).is(0);
    results[k] = is_log_sum ? made[1]
                            : ir::Value{ir::constant(a.importer().graph(), a.dtype(k),
                                                     a.result(k).device, {}, a.shape(k))};
  }
  return results;
}

Argument log_sum_operand(const Args& a, const Attention& own) {
  return contiguous_operand(reshape(a.tensor(kLogSum), per_query(a, own).layout.sizes));
}

Results backward_by_flash(const Args& a, const Attention& own, AttentionForm form) {
  const std::vector<Argument> in = kernel_operands(a, own, form);
  const std::vector<ir::Value> gradients =
      flash_attention_backward(a, own,
                               {heads(a, 0, a.tensor(0)), in[0], in[1], in[2],
                                heads(a, kResult, a.tensor(kResult)), log_sum_operand(a, own)});
  return {gradients.begin(), gradients.end()};
}

Results backward_in_one_kernel(const Args& a, const Attention& own, AttentionForm form) {
  const Term overlap = sum(a.operand(0) * a.operand(kResult), {3});
  std::vector<Argument> tensors = kernel_operands(a, own, form);
  tensors.insert(tensors.end(),
                 {contiguous_operand(reshape(overlap, per_query(a, own).layout.sizes)),
                  log_sum_operand(a, own), heads(a, 0, a.tensor(0))});
  if (own.mask != nullptr)
    tensors.push_back(in_chunks(a, permute(distinct_mask(a, own, form), kRowForEachKey)));
  const Expr count = own.scores[1];
  const std::vector<ir::Value> made = a.importer().emit_call(
      own.call(ir::attention::kBackward, std::move(tensors)),
      {heads_type(a, 0, count), heads_type(a, 1, count), heads_type(a, 2, count)});
  const auto over_group = [&](size_t k) -> Term {
    Shape shape = a.shape(k);
    if (shape[1] == count) return made[k];
    shape.insert(shape.begin() + 2, count / shape[1]);
    return reshape(sum(reshape(widen(made[k]), shape), {2}), a.shape(k));
  };
  return {made[0], over_group(1), over_group(2)};
}

}  // namespace

Results attend_on_gpu(const Args& a, AttentionForm form) {
  const Settings& settings = a.settings();
  if (math_type(a.dtype()) != DType::kF32) throw Unsupported{"PyTorch's library serves this type"};
  Attention own(a, form);
  own.undo_repeats();
  const Expr work = multiply_adds(a, own);
  const bool reads_keys_once = own.key->shape[1] == own.scores[1] && own.scores[2].is(1);
  if (settings.is_inference && own.scores[2]->hi <= kFewQueries &&
      (reads_keys_once || work->hint <= kMostRepeatedWork))
    return spelled_out(a, own, true);
  const bool fits = fits_kernel(a, own, ir::attention::kWidestHead);
  if (fits && form.plans_each_shape && has_varying_length(own))
    return with_log_sum(a, (prefers_flash(a, own) ? by_flash : in_one_kernel)(a, own, form));
  if (!settings.is_inference) throw Unsupported{"PyTorch's library serves training"};
  const bool is_small = work->hint <= (work.constant() ? kMostQuickWork : kMostVaryingWork);
  if (!settings.has_tensor_cores || !(settings.is_for_package || (fits && is_small)))
    throw Unsupported{"PyTorch's library is faster for so many queries"};
  return fits ? Term(in_one_kernel(a, own, form)[0]) : spelled_out(a, own, false);
}

Results attend_backward_on_gpu(const Args& a, AttentionForm form) {
  Attention own(a, form);
  if (!fits_kernel(a, own, kWidestTrainedHead) || !has_varying_length(own) ||
      own.key->shape != own.value->shape)
    throw Unsupported{"PyTorch's library serves training"};
  if (prefers_flash(a, own)) return backward_by_flash(a, own, form);
  own.undo_repeats();
  return backward_in_one_kernel(a, own, form);
}

}  // namespace kiln::aten
