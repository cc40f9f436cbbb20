// Dropout, uniform numbers and coin flips from a Philox generator, with the very numbers that
// eager's kernels would draw. Every other draw is made by PyTorch, in the program's order of
// effects.
#include "aten/compose.h"

namespace kiln::aten {
namespace {

constexpr int64_t kEagerBlock = 256;

// How many neighbours one of eager's threads takes at a time. That depends on what divides the
// element count, so it is an expression too.
Expr eager_vector_width(Expr count, DType dtype) {
  const Expr one = count.context().constant(1);
  Expr width = one;
  for (int64_t wider = 2; wider * bytes_of(dtype) <= 16; wider *= 2) {
    width = width + (one - sym::min(count % wider, one)) * (wider / 2);
  }
  return width;
}

// For each element of a dense tensor, a 32-bit word, as a kernel of eager's assigns them if each of
// its threads takes `width` neighbours at a time.
Term draw_words(const Args& a, const Layout& layout, Expr width) {
  const auto found = a.settings().generators.find(a.device());
  if (found == a.settings().generators.end())
    throw Unsupported{"only PyTorch has this device's generator"};
  const Generator& generator = found->second;
  const Expr count = element_count(a.context(), layout.sizes);
  const Expr threads = sym::min(sym::ceil_div(count, kEagerBlock),
                                a.number(generator.resident_threads / kEagerBlock)) *
                       kEagerBlock;
  const auto number = [](Expr e) { return Argument{.kind = Argument::Kind::kInt, .expr = e}; };
  const Expr seed = a.context().new_size(-sym::kInfinity, sym::kInfinity, 0);
  const Expr offset = a.context().new_size(0, sym::kInfinity, 0);
  a.importer().emit_call({.name = std::string(builtin::kDraw),
                          .arguments = {number(a.number(generator.number)),
                                        number(sym::ceil_div(count, threads * 4) * 4)},
                          .has_effect = true},
                         {TensorType{.number = seed}, TensorType{.number = offset}});

  const Expr i = dot(a.context(), a.indices(layout.sizes), layout.strides);
  const Expr turn = i / (width * threads);
  // Without vectors, a thread spreads one call's four words over four turns.
  const Expr in_vectors = sym::min(width - 1, a.number(1));
  const Expr position =
      in_vectors * (turn * sym::max(width, a.number(4)) + i % width) + (-in_vectors + 1) * turn;
  const auto value = [&](Expr e) { return a.index_value(DType::kI64, e, layout.sizes); };
  const Term counter = value(offset / 4) + value(position / 4);
  const Term thread = value(i / width % threads);
  const Term pair = where(eq(value(position % 4 / 2), 0),
                          ir::apply(Op::kPhiloxLow, {value(seed), counter, thread}),
                          ir::apply(Op::kPhiloxHigh, {value(seed), counter, thread}));
  return ir::apply(Op::kShiftRight, {pair, value(position % 2 * 32)}) & value(a.number(UINT32_MAX));
}

// Gives numbers above zero and up to one.
Term draw_fractions(const Args& a, const Layout& layout, Expr width) {
  if (element_count(a.context(), layout.sizes)->lo == 0) throw Unsupported{"it may draw nothing"};
  if (!is_dense(layout.sizes, layout.strides) || a.dtype(0) == DType::kF64)
    throw Unsupported{"eager draws in another order for this layout or type"};
  return ir::apply(Op::kFma, {cast(draw_words(a, layout, width), DType::kF32), 0x1p-32, 0x1p-33});
}

// The same for an op that fills its result, whose kernel takes one element at a time.
Term fill_with_fractions(const Args& a, const Layout& layout) {
  if ((element_count(a.context(), layout.sizes) * bytes_of(a.dtype()))->hi > INT32_MAX)
    throw Unsupported{"eager may draw so many numbers in parts"};
  return draw_fractions(a, layout, a.number(1));
}

const Layout& overwritten(const Args& a, size_t generator) {
  if (a.has(generator)) throw Unsupported{"it has a generator of its own"};
  return a.importer().layout(a.at(0).number);
}

Term uniform(const Args& a, const Layout& layout, double least, double bound) {
  const auto rounded = [&](double number) { return widen(a.constant(a.dtype(), number)); };
  const Term from = rounded(least);
  const Term to = rounded(bound);
  const Term range = widen(cast(to - from, a.dtype()));
  const Term drawn =
      widen(cast(ir::apply(Op::kFma, {fill_with_fractions(a, layout), range, from}), a.dtype()));
  return where(eq(drawn, to), from, drawn);
}

Results dropout(const Args& a) {
  const Layout& layout = a.importer().layout(a.at(0).number);
  const double keep = 1 - a.real(1);
  if ((a.has(2) && !a.flag(2)) || keep == 0) throw Unsupported{"it may draw nothing"};
  if (!sym::is_multiple(layout.offset * bytes_of(a.dtype(0)), 16))
    throw Unsupported{"eager draws in another order for this layout or type"};
  const Expr width = eager_vector_width(element_count(a.tensor(0)), a.dtype(0));
  const Term is_kept = lt(draw_fractions(a, layout, width), keep);
  return {a.operand(0) * cast(is_kept, DType::kF32) * (1.0 / static_cast<float>(keep)), is_kept};
}

}  // namespace

void add_random(Registry& ops) {
  ops.add("native_dropout", dropout);
  ops.add("rand rand_like", [](const Args& a) { return uniform(a, a.result().layout, 0, 1); });
  ops.add("uniform_",
          [](const Args& a) { return uniform(a, overwritten(a, 3), a.real(1), a.real(2)); });
  ops.add("bernoulli_.float", [](const Args& a) {
    const double chance = a.real(1);
    return lt(fill_with_fractions(a, overwritten(a, 2)), chance);
  });
}

}  // namespace kiln::aten
