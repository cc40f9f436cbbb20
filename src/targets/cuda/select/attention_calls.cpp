#include "targets/cuda/select/attention_calls.h"

#include <algorithm>

#include "loop/axes.h"
#include "select/modified_attention.h"
#include "targets/cuda/attention/few_queries.h"

namespace kiln::cuda {
namespace {

using ir::Reducer;
using select::contiguous_operand;
using select::TensorType;

constexpr int64_t kInAChunk = 8;
constexpr int64_t kBitsOfAWord = 32;
// These two are as in a Sight.
constexpr int kShows = 1;
constexpr int kChanges = 2;

// Gives an operand that serves each head and row that it has one for.
Argument spread_over_heads(Term x) {
  Argument operand = contiguous_operand(x);
  for (int dim = 0; dim < 3; ++dim) {
    if (x->shape[dim].is(1)) operand.layout.value().strides[dim] = context_of(x).constant(0);
  }
  return operand;
}

// Cuts a dimension into runs, which follow it as a dimension of their own. The last element
// repeats.
Term in_runs(Term x, int dim, int64_t length) {
  Shape shape = x->shape;
  shape[dim] = sym::ceil_div(shape[dim], length);
  shape.insert(shape.begin() + dim + 1, context_of(x).constant(length));
  Exprs map = ir::dim_variables(context_of(x), shape);
  map[dim] = sym::min(map[dim] * length + map[dim + 1], x->shape[dim] - 1);
  map.erase(map.begin() + dim + 1);
  return view(x, shape, std::move(map));
}

// So many columns make a cell's side.
Argument cells_operand(Term shows, Term changes, int64_t columns) {
  const auto anywhere = [&](Term flag, int bit) {
    const Term squares = in_runs(in_runs(cast(flag, DType::kI32), 3, columns), 2, kSideOfACell);
    return reduce(Reducer::kMax, squares, {3, 5}) * bit;
  };
  const Term cells = cast(anywhere(shows, kShows) | anywhere(changes, kChanges), DType::kU8);
  const Shape& shape = cells->shape;
  return spread_over_heads(reshape(cells, {shape[0], shape[1], shape[2], shape[4]}));
}

Term are_finite(std::span<const Term> tensors) {
  Term total;
  for (const Term x : tensors) {
    const Term own = reshape(sum(widen(x) * 0.0, aten::dim_range(0, x->rank())), {});
    total = total != nullptr ? total + own : own;
  }
  return eq(total, 0);
}

std::vector<ir::Value> emit(Term query, const AttentionCall& call,
                            const select::ResultTypes& types) {
  using Work = AttentionCall::Work;
  const bool is_forward = call.work == Work::kForward || call.work == Work::kInParts;
  return select::add_kernel_call(*query->graph,
                                 is_forward ? ir::Heavy::kAttention : ir::Heavy::kAttentionBackward,
                                 call.to_arguments(context_of(query)), types);
}

// Gives the type for each head of queries, in the same order.
TensorType for_each_head(TensorType type, Expr count) {
  Layout& layout = type.layout;
  if (layout.sizes[1] == count) return type;
  layout.sizes[1] = count;
  layout.strides = dense_strides(layout.sizes, std::array{0, 2, 1, 3});
  return type;
}

Term summed_over_group(Term x, Shape shape) {
  if (x->shape == shape) return x;
  Shape apart = shape;
  apart.insert(apart.begin() + 2, x->shape[1] / shape[1]);
  return reshape(sum(reshape(widen(x), apart), {2}), std::move(shape));
}

}  // namespace

bool has_aligned_rows(const Layout& layout) {
  const auto is_aligned = [](Expr e) { return sym::is_multiple(e, kInAChunk); };
  return layout.strides.back().is(1) && is_aligned(layout.offset) &&
         std::ranges::all_of(std::span(layout.strides).first(3), is_aligned);
}

std::optional<Argument> window_on_source(Term x) {
  // A projection may hold the query, the keys and the values, of which the last two are smaller.
  constexpr int64_t kLargestSource = 16;
  const Exprs at = ir::dim_variables(context_of(x), x->shape);
  const auto [found, index] = select::follow_moves(x, at);
  const Term source = x->graph->nodes()[found->id].get();
  Exprs strides = source->strides.value_or(contiguous_strides(source->shape));
  Layout layout{x->shape, {}, dot(context_of(x), index, strides)};
  for (int dim = 0; dim < x->rank(); ++dim) {
    const Expr stride =
        x->shape[dim].is(1) ? x->shape[dim] * 0 : loop::stride_along(layout.offset, at[dim]);
    if (!stride) return std::nullopt;
    layout.strides.push_back(stride);
    layout.offset = layout.offset - stride * at[dim];
  }
  if (layout.offset.uses_indices() || !has_aligned_rows(layout) ||
      element_count(source)->hint > kLargestSource * element_count(x)->hint)
    return std::nullopt;
  Argument operand = select::library_operand(source, std::move(strides));
  operand.layout = std::move(layout);
  return operand;
}

Argument heads_operand(Term x) {
  std::optional<Argument> window = window_on_source(x);
  return window ? std::move(*window) : contiguous_operand(x);
}

Argument bias_operand(Term bias) {
  Shape shape = bias->shape;
  shape[3] = sym::ceil_div(shape[3], kInAChunk) * kInAChunk;
  return spread_over_heads(reshape(in_runs(bias, 3, kInAChunk), shape));
}

bool suits_pipeline(const AttentionCall& call, const TargetTraits& target) {
  // Multiply-adds for each multiprocessor. With fewer, small blocks that start quickly end sooner.
  // Sizes that vary also have the host describe the tensors anew for each call.
  constexpr int64_t kLeastWork = 90'000;
  constexpr int64_t kLeastVaryingWork = 500'000;
  const auto can_be_mapped = [](const Argument& operand) {
    const auto& [sizes, strides, offset] = operand.layout.value();
    for (int dim = 0; dim < 3; ++dim) {
      const bool needs_stride = dim == 2 || !sizes[dim].is(1);
      if (sizes[dim]->lo < 1 || sizes[dim]->hi > INT32_MAX ||
          (needs_stride && strides[dim]->lo < 1))
        return false;
    }
    return true;
  };
  const Shape& queries = call.queries();
  const Expr work = queries[0] * queries[1] * queries[2] * queries[3] * call.keys()[2];
  return target.has_warpgroups && queries[3]->hi <= kWidestPipelinedHead &&
         call.keys() == call.value.layout.value().sizes &&
         std::ranges::all_of(std::array{call.query, call.key, call.value}, can_be_mapped) &&
         (!is_given(call.gradient) || can_be_mapped(call.gradient)) &&
         work->hint >= (work.constant() ? kLeastWork : kLeastVaryingWork) * target.processors;
}

void show_by_bits(AttentionCall& call, Term mask) {
  const Term runs = cast(in_runs(mask, 3, kBitsOfAWord), DType::kI32);
  const Term summed =
      sum(ir::apply(ir::Op::kShiftLeft, {runs, positions(runs, 4, DType::kI32)}), {4});
  const Term words = reshape(summed, {summed->shape.begin(), summed->shape.end() - 1});
  call.bits = spread_over_heads(permute(words, std::array{0, 1, 3, 2}));
  call.cells = cells_operand(ne(words, 0), ne(words, -1), kSideOfACell / kBitsOfAWord);
}

void show_by_bias(AttentionCall& call, Term bias, const std::vector<Term>& tensors) {
  // With fewer keys, finding what a bias hides takes longer than it saves.
  constexpr int64_t kFewestSkippedKeys = 1024;
  // One that differs by head is seldom a mask.
  if (!call.is_pipelined || !bias->shape[1].is(1) || call.keys()[2]->hint < kFewestSkippedKeys)
    return;
  // Masks seldom hold -inf: PyTorch gives cuDNN -65504. A weight is exactly zero all the same if
  // its bias is far enough below the highest in its row, and the scores cannot make up for that.
  constexpr double kLargestScore = 16384;
  constexpr double kHidingGap = 2.5 * kLargestScore;
  const Term given = widen(bias);
  const Term allowed = call.is_causal
                           ? where(le(positions(given, 3), positions(given, 2)), given, -aten::kInf)
                           : given;
  const Term highest = reduce(Reducer::kMax, allowed, {3});
  const Term is_hidden = le(allowed - highest, -kHidingGap) | eq(highest, -aten::kInf);
  call.cells = cells_operand(~is_hidden, ne(given, 0), kSideOfACell);

  const auto longest_squared = [](Term x) {
    return reshape(reduce(Reducer::kMax, sum(widen(x) * widen(x), {3}), {0, 1, 2}), {});
  };
  const Term squared_score =
      longest_squared(tensors[0]) * longest_squared(tensors[1]) * (call.scale * call.scale);
  call.may_skip = contiguous_operand(le(squared_score, kLargestScore * kLargestScore) &
                                     are_finite(std::span(tensors).subspan(2)));
}

void skip_if_finite(AttentionCall& call, const std::vector<Term>& tensors) {
  call.may_skip = contiguous_operand(are_finite(tensors));
}

TensorType per_query(Term query) {
  const Shape shape(query->shape.begin(), query->shape.end() - 1);
  return {DType::kF32, query->device, {shape, contiguous_strides(shape), shape[0] * 0}};
}

TensorType heads_type(Term x, const Shape& shape, const Argument& like) {
  const Exprs& strides = like.layout.value().strides;
  return select::library_result(
      x, shape,
      strides[1]->hint < strides[2]->hint ? std::array{0, 2, 1, 3} : std::array{0, 1, 2, 3});
}

std::vector<ir::Value> attend(Term query, const AttentionCall& call, const TensorType& result) {
  select::ResultTypes types{result, per_query(query)};
  if (call.keeps_rest) types.emplace_back(per_query(query));
  return emit(query, call, types);
}

Term attend_in_parts(Term query, AttentionCall call, const TensorType& result,
                     const TargetTraits& target) {
  call.work = AttentionCall::Work::kInParts;
  const FewQueries plan(call);
  const int64_t most = plan.most_parts(target);
  if (most == 1) return emit(query, call, {result})[0];
  Shape shape = query->shape;
  shape[3] = context_of(query).constant(most * plan.floats_of_a_part());
  const Term parts =
      emit(query, call, {select::library_result(widen(query), shape, aten::dim_range(0, 4))})[0];
  const Argument count{.kind = Argument::Kind::kInt, .expr = plan.parts(most)};
  return select::add_kernel_call(*query->graph, ir::Heavy::kJoinParts,
                                 {contiguous_operand(parts), count}, {result})[0];
}

std::vector<Term> differentiate(Term query, AttentionCall call, const select::ResultTypes& types,
                                const TargetTraits& target, bool keeps_softmax) {
  using Work = AttentionCall::Work;
  // Enough items must remain to share out evenly.
  constexpr int64_t kFewestKeysOfAProcessor = 384;
  const Shape& keys = types[1].value().layout.sizes;
  const bool adds_members = call.is_pipelined && keys[0]->hint * keys[1]->hint * keys[2]->hint >=
                                                     kFewestKeysOfAProcessor * target.processors;
  const auto of_keys = [&](size_t k) {
    return for_each_head(types[k].value(), adds_members ? keys[1] : query->shape[1]);
  };
  std::vector<Term> made;
  if (call.is_pipelined) {
    Shape scores = query->shape;
    scores[3] = sym::ceil_div(keys[2], kInAChunk) * kInAChunk;
    select::ResultTypes of_queries{types[0]};
    if (keeps_softmax)
      of_queries.emplace_back(select::library_result(widen(query), scores, aten::dim_range(0, 4)));
    call.work = Work::kOfQueries;
    const std::vector<ir::Value> first = emit(query, call, of_queries);
    call.work = Work::kOfKeys;
    const std::vector<ir::Value> second = emit(query, call, {of_keys(1), of_keys(2)});
    made = {first[0], second[0], second[1]};
    if (keeps_softmax) made.push_back(slice(first[1], 3, keys[2] * 0, keys[2]));
  } else {
    call.work = Work::kBackward;
    std::ranges::copy(emit(query, call, {types[0], of_keys(1), of_keys(2)}),
                      std::back_inserter(made));
  }
  for (const size_t k : {1, 2}) made[k] = summed_over_group(made[k], keys);
  return made;
}

}  // namespace kiln::cuda
