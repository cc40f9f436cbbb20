// Dropout from a Philox generator, with the very numbers that eager's kernel would draw. Every
// other draw is made by PyTorch, in the program's order of effects.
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

// For each element of a dense tensor, a 32-bit word, as eager's kernel assigns them.
Term draw_words(const Args& a, const Layout& layout, const Generator& generator) {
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
  const Expr width = eager_vector_width(count, a.dtype(0));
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

Results dropout(const Args& a) {
  const auto generator = a.settings().generators.find(a.device());
  if (generator == a.settings().generators.end())
    throw Unsupported{"only PyTorch has this device's generator"};
  const Layout& layout = a.importer().layout(a.at(0).number);
  const double keep = 1 - a.real(1);
  if ((a.has(2) && !a.flag(2)) || keep == 0 || element_count(a.tensor(0))->lo == 0)
    throw Unsupported{"it may draw nothing"};
  if (!is_dense(layout.sizes, layout.strides) ||
      !sym::is_multiple(layout.offset * bytes_of(a.dtype(0)), 16) || a.dtype(0) == DType::kF64) {
    throw Unsupported{"eager draws in another order for this layout or type"};
  }
  const Term uniform = ir::apply(
      Op::kFma, {cast(draw_words(a, layout, generator->second), DType::kF32), 0x1p-32, 0x1p-33});
  const Term is_kept = lt(uniform, keep);
  return {a.operand(0) * cast(is_kept, DType::kF32) * (1.0 / static_cast<float>(keep)), is_kept};
}

}  // namespace

void add_random(Registry& ops) { ops.add("native_dropout", dropout); }

}  // namespace kiln::aten
