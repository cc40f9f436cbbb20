// PyTorch's fused kernels are the fastest for many queries. Kiln attends by itself where there is
// little to do, as in decoding, and in packages, to spare them libtorch. Lengths that vary are kept
// from cuDNN, whose plan for one of them takes as long as many calls.
#include <algorithm>

#include "targets/cuda/calls.h"
#include "targets/cuda/select/flash_attention.h"

namespace kiln::cuda {
namespace {

using aten::kInf;
using ir::Reducer;
using select::Attention;
using select::contiguous_operand;
using select::TensorType;

constexpr int64_t kFewQueries = 4;
// Reductions read the keys again for each query of a group, which only so much work can afford.
constexpr int64_t kMostRepeatedWork = 1 << 26;
// Multiply-adds, up to which starting a library's kernel takes longer than it saves.
constexpr int64_t kMostQuickWork = 1 << 26;
// The same where sizes vary, since only Kiln's kernels let one CUDA graph serve them all.
constexpr int64_t kMostVaryingWork = 1 << 28;
constexpr int64_t kInAChunk = 8;
constexpr std::array kRowsOutsideHeads{0, 2, 1, 3};
constexpr std::array kRowForEachKey{0, 1, 3, 2};

// These are dimensions of [batch, key heads, group, queries, keys, width].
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
Term as_long_as_keys(const HeavyOp& op, const Attention& own) {
  const Expr keys = own.key->shape[2];
  const Expr values = own.value->shape[2];
  if (keys == values) return own.value;
  if (values->lo < 1) throw Unsupported{"its values may be fewer than its keys"};
  Exprs map = op.indices(own.key->shape);
  map[2] = sym::min(map[2], values - 1);
  return checked(view(own.value, own.key->shape, std::move(map)),
                 eq(index_value(op.graph(), DType::kI64, op.device(), keys - values), 0));
}

Term spelled_out(const HeavyOp& op, const Attention& own, bool has_few_queries) {
  const Shape& keys = own.key->shape;
  const Expr one = op.number(1);
  const auto multiply = [&](Term left, Term right, int dim) {
    return has_few_queries ? sum(left * right, {dim}) : ir::product(left, right, {dim});
  };
  const auto shared = [&](Term x) {
    return reshape(widen(x), {keys[0], keys[1], one, one, keys[2], keys[3]});
  };
  const Term query = reshape(
      widen(own.query), {keys[0], keys[1], own.scores[1] / keys[1], own.scores[2], one, keys[3]});
  const Term weights = weights_of(own, multiply(query, shared(own.key), kWidth));
  return reshape(multiply(weights, shared(as_long_as_keys(op, own)), kKeys), op.shape());
}

bool has_aligned_rows(const Layout& layout) {
  const auto is_aligned = [](Expr e) { return sym::is_multiple(e, kInAChunk); };
  return layout.strides.back().is(1) && is_aligned(layout.offset) &&
         std::ranges::all_of(std::span(layout.strides).first(3), is_aligned);
}

Argument heads(const HeavyOp& op, Role role, Term x) {
  if (ir::Value{x} != ir::Value{op.tensor(role)}) return contiguous_operand(x);
  const Argument operand = as_in_eager(op, role);
  const bool is_aligned =
      !op.graph().nodes()[operand.number]->unaligned && has_aligned_rows(operand.layout.value());
  return is_aligned ? operand : contiguous_operand(x);
}

bool fits_kernel(const HeavyOp& op, const Attention& own, int64_t widest) {
  const int64_t width = own.query->shape[3]->hint;
  const bool has_fitting_mask =
      own.mask == nullptr || own.mask->dtype == op.dtype() || own.mask->dtype == DType::kF32;
  return op.target().has_matrix_units && is_half(op.dtype()) && has_fitting_mask &&
         width % (2 * kInAChunk) == 0 && width <= widest;
}

bool has_varying_length(const Attention& own) {
  return !own.scores[2].constant() || !own.scores[3].constant();
}

Expr multiply_adds(const HeavyOp& op, const Attention& own) {
  return element_count(op.context(), own.scores) * own.query->shape[3];
}

bool prefers_flash(const HeavyOp& op, const Attention& own) {
  return op.device().is_cuda() && !op.purpose().is_for_package && own.mask == nullptr &&
         (!own.is_causal || own.scores[2] == own.scores[3]) && own.key->shape == own.value->shape &&
         own.query->shape[3]->hint <= kWidestTrainedHead &&
         multiply_adds(op, own)->hint > kMostVaryingWork;
}

// Gives the mask with one element along each dimension that eager has expanded.
Term distinct_mask(const HeavyOp& op, const Attention& own) {
  const Exprs strides = op.eager_strides(Role::kMask);
  Term mask = own.mask;
  for (int dim = 0; dim + 1 < mask->rank(); ++dim) {
    if (strides[dim].is(0) && mask->shape[dim]->lo > 0)
      mask = slice(mask, dim, op.number(0), op.number(1));
  }
  if (mask->rank() == 4) return mask;
  return reshape(mask, {op.number(1), op.number(1), mask->shape[0], mask->shape[1]});
}

std::vector<Argument> kernel_operands(const HeavyOp& op, const Attention& own) {
  return {heads(op, Role::kQuery, own.query), heads(op, Role::kKey, own.key),
          heads(op, Role::kValue, own.value),
          own.mask != nullptr ? mask_in_chunks(distinct_mask(op, own)) : Argument()};
}

// Describes result `k` with these heads, as eager lays it out if a kernel can.
TensorType heads_type(const HeavyOp& op, size_t k, Expr count) {
  TensorType type = op.result(k);
  Layout& layout = type.layout;
  if (layout.sizes[1] == count && has_aligned_rows(layout)) return type;
  layout.sizes[1] = count;
  layout.strides = dense_strides(layout.sizes, kRowsOutsideHeads);
  return type;
}

// Describes a float32 for each query.
TensorType per_query(const HeavyOp& op, const Attention& own) {
  const Shape shape(own.scores.begin(), own.scores.end() - 1);
  return {DType::kF32, op.device(), {shape, contiguous_strides(shape), op.number(0)}};
}

// These return the result and its log-sum-exp.
std::vector<ir::Value> in_one_kernel(const HeavyOp& op, const Attention& own) {
  return own.call_kernel(op, kernel_operands(op, own),
                         {heads_type(op, 0, own.scores[1]), per_query(op, own)});
}

std::vector<ir::Value> by_flash(const HeavyOp& op, const Attention& own) {
  return flash_attention(op, own, kernel_operands(op, own), per_query(op, own));
}

// The results after the first two describe dropout, of which there is none.
Results with_log_sum(const HeavyOp& op, const std::vector<ir::Value>& made) {
  Results results(op.result_count());
  results[0] = made[0];
  for (size_t k = 1; k < results.size(); ++k) {
    if (!op.has_result(k) || op.dtype(k) == DType::kOpaque) continue;
    const bool is_log_sum = k == 1 && !element_count(op.context(), op.shape(k)).is(0);
    results[k] = is_log_sum ? made[1]
                            : ir::Value{ir::constant(op.graph(), op.dtype(k), op.result(k).device,
                                                     {}, op.shape(k))};
  }
  return results;
}

Argument log_sum_operand(const HeavyOp& op, const Attention& own) {
  return contiguous_operand(reshape(op.tensor(Role::kLogSum), per_query(op, own).layout.sizes));
}

Results backward_by_flash(const HeavyOp& op, const Attention& own) {
  const std::vector<Argument> in = kernel_operands(op, own);
  const std::vector<ir::Value> gradients = flash_attention_backward(
      op, own,
      {heads(op, Role::kGradient, op.tensor(Role::kGradient)), in[0], in[1], in[2],
       heads(op, Role::kOutput, op.tensor(Role::kOutput)), log_sum_operand(op, own)});
  return {gradients.begin(), gradients.end()};
}

Results backward_in_one_kernel(const HeavyOp& op, const Attention& own) {
  const Term overlap = sum(op.operand(Role::kGradient) * op.operand(Role::kOutput), {3});
  std::vector<Argument> tensors = kernel_operands(op, own);
  tensors.insert(
      tensors.end(),
      {contiguous_operand(reshape(overlap, per_query(op, own).layout.sizes)),
       log_sum_operand(op, own), heads(op, Role::kGradient, op.tensor(Role::kGradient))});
  if (own.mask != nullptr)
    tensors.push_back(mask_in_chunks(permute(distinct_mask(op, own), kRowForEachKey)));
  const Expr count = own.scores[1];
  const std::vector<ir::Value> made = own.call_kernel(
      op, std::move(tensors),
      {heads_type(op, 0, count), heads_type(op, 1, count), heads_type(op, 2, count)});
  const auto over_group = [&](size_t k) -> Term {
    Shape shape = op.shape(k);
    if (shape[1] == count) return made[k];
    shape.insert(shape.begin() + 2, count / shape[1]);
    return reshape(sum(reshape(widen(made[k]), shape), {2}), op.shape(k));
  };
  return {made[0], over_group(1), over_group(2)};
}

}  // namespace

Argument spread_over_heads(Term x) {
  Argument operand = contiguous_operand(x);
  for (int dim = 0; dim < 3; ++dim) {
    if (x->shape[dim].is(1)) operand.layout.value().strides[dim] = context_of(x).constant(0);
  }
  return operand;
}

Argument mask_in_chunks(Term mask) {
  Shape shape = mask->shape;
  shape[3] = sym::ceil_div(shape[3], kInAChunk) * kInAChunk;
  Exprs map = ir::dim_variables(context_of(mask), shape);
  map[3] = sym::min(map[3], mask->shape[3] - 1);
  return spread_over_heads(view(mask, shape, std::move(map)));
}

Results choose_attention(const HeavyOp& op) {
  const bool is_inference = op.purpose().is_inference;
  const bool is_for_package = op.purpose().is_for_package;
  if (math_type(op.dtype()) != DType::kF32) throw Unsupported{"PyTorch's library serves this type"};
  Attention own(op);
  own.undo_repeats();
  const Expr work = multiply_adds(op, own);
  const bool reads_keys_once = own.key->shape[1] == own.scores[1] && own.scores[2].is(1);
  if (is_inference && own.scores[2]->hi <= kFewQueries &&
      (reads_keys_once || work->hint <= kMostRepeatedWork))
    return spelled_out(op, own, true);
  const bool fits = fits_kernel(op, own, kWidestHead);
  if (fits && own.library_plans_each_shape && has_varying_length(own))
    return with_log_sum(op, (prefers_flash(op, own) ? by_flash : in_one_kernel)(op, own));
  if (!is_inference) throw Unsupported{"PyTorch's library serves training"};
  const bool is_small = work->hint <= (work.constant() ? kMostQuickWork : kMostVaryingWork);
  if (!op.target().has_matrix_units || !(is_for_package || (fits && is_small)))
    throw Unsupported{"PyTorch's library is faster for so many queries"};
  return fits ? Term(in_one_kernel(op, own)[0]) : spelled_out(op, own, false);
}

Results choose_attention_backward(const HeavyOp& op) {
  Attention own(op);
  if (!fits_kernel(op, own, kWidestTrainedHead) || !has_varying_length(own) ||
      own.key->shape != own.value->shape)
    throw Unsupported{"PyTorch's library serves training"};
  if (prefers_flash(op, own)) return backward_by_flash(op, own);
  own.undo_repeats();
  return backward_in_one_kernel(op, own);
}

}  // namespace kiln::cuda
