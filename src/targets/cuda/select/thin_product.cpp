#include "targets/cuda/select/thin_product.h"

#include "base/integers.h"

namespace kiln::cuda {
namespace {

// For each element that is read or written. With more, a library's faster arithmetic would show.
constexpr double kMostMultiplyAdds = 48;

// A block makes about so many sums, and so many blocks fill any GPU.
constexpr int64_t kSumsOfABlock = 2048;
constexpr int64_t kEnoughBlocks = 1024;
constexpr int64_t kFewestParts = 4;
// The depth of a part. With less, the partial sums would be much of the traffic.
constexpr int64_t kShallowestPart = 64;
constexpr int64_t kDepthOfAStep = 32;
// A thread stores so many at once, if the rows of the partial sums are a multiple.
constexpr int64_t kSumsOfAStore = 8;

constexpr std::array kTransposed{1, 0};

// [lines, depth] as [parts, lines, 1, depth of a part], with zeros at the end. `side` is where the
// lines go, of the two middle dimensions. The last line repeats, up to `lines`.
Term in_parts(Term x, int side, Expr lines, Expr parts, Expr each) {
  sym::Context& context = context_of(x);
  Shape shape{parts, context.constant(1), context.constant(1), each};
  shape[1 + side] = lines;
  const Exprs index = ir::dim_variables(context, shape);
  const Expr position = index[0] * each + index[3];
  const Expr line = sym::min(index[1 + side], x->shape[0] - 1);
  return view(x, shape, {line, position}, {x->shape[1] - 1 - position});
}

}  // namespace

bool is_thin_and_varies(const HeavyOp& op, Term left, Term right) {
  if (!op.target().has_matrix_units || math_type(op.dtype()) != DType::kF32 || left->rank() != 2)
    return false;
  bool varies = false;
  double elements = 0;  // for each multiply-add, once the sizes that vary are large
  for (const Expr size : {left->shape[0], left->shape[1], right->shape[1]}) {
    varies |= !size.constant();
    if (size.constant()) elements += 1 / std::max(static_cast<double>(size->value), 1.0);
  }
  return varies && left->shape[1]->lo > 0 && elements * kMostMultiplyAdds >= 1;
}

Term thin_product(const HeavyOp& op, Term left, Term right) {
  const Expr depth = left->shape[1];
  const bool uses_tf32 = op.allows_tf32();
  right = permute(right, kTransposed);
  const int64_t sums = std::max<int64_t>(element_count(op.context(), op.shape())->hint, 1);
  const int64_t most_parts = kEnoughBlocks / ceil_div(sums, kSumsOfABlock);
  if (most_parts < kFewestParts || depth->hi < kFewestParts * kShallowestPart) {
    const Expr one = op.number(1);
    return reshape(ir::product(in_parts(left, 0, left->shape[0], one, depth),
                               in_parts(right, 1, right->shape[0], one, depth), {3}, uses_tf32),
                   op.shape());
  }
  const Expr each = sym::max(sym::ceil_div(depth, most_parts * kDepthOfAStep) * kDepthOfAStep,
                             op.number(kShallowestPart));
  const Expr parts = sym::min(sym::ceil_div(depth, each), op.number(most_parts));
  // Tiles can be shorter than they can be narrow.
  const bool turns = right->shape[0]->hi < left->shape[0]->hi;
  if (turns) std::swap(left, right);
  const Shape shape{left->shape[0], right->shape[0]};
  const Expr columns = sym::ceil_div(shape[1], kSumsOfAStore) * kSumsOfAStore;
  const Term partial = ir::product(in_parts(left, 0, shape[0], parts, each),
                                   in_parts(right, 1, columns, parts, each), {3}, uses_tf32);
  const Term total = reshape(sum(slice(partial, 2, op.number(0), shape[1]), {0}), shape);
  return turns ? permute(total, kTransposed) : total;
}

}  // namespace kiln::cuda
