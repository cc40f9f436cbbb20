// The inner loops are in prelude/thin.c. An item is some of the long operand's rows.
#include "targets/cpu/thin_product.h"

#include <algorithm>

#include "base/integers.h"

namespace kiln::cpu {
namespace {

using loop::Code;

constexpr int64_t kFew = 8;
constexpr int64_t kMany = 32;  // rows and steps; with fewer, a tile does as well
constexpr int64_t kRowUnit = 16;
constexpr int64_t kChunk = 1024;  // rows between two visits to the epilogue
constexpr int64_t kPitch = kChunk + 16;
constexpr int64_t kDeepestChunk = 4096;
static_assert(kFew * (kDeepestChunk + 16) <= kStageRoom && kChunk * kRowUnit <= kStageRoom);

// Whether it is in panels, or a plain matrix of float32 or of narrower floats.
bool can_stream(const ProductWriter& writer, const Factor& factor) {
  if (!factor.row_step) return factor.side.is_in_panels;
  const loop::Instruction& value = writer.kernel().body[factor.value];
  const bool is_widened = value.code == Code::kApply && value.op == ir::Op::kCast &&
                          value.arguments[0] == factor.load &&
                          is_half(writer.kernel().body[factor.load].dtype);
  return factor.load == factor.value || is_widened;
}

// The position of the factor that is likelier to have few rows.
size_t short_side(const ProductWriter& writer) {
  const auto rank = [&](const Factor& factor) {
    return std::pair(writer.extent(factor.rows)->lo > kFew, factor.side.rows);
  };
  return rank(writer.factors()[1]) < rank(writer.factors()[0]) ? 1 : 0;
}

// Where rows lie side by side, a wide item makes long runs.
int64_t rows_in_an_item(const ProductWriter& writer, const Factor& many) {
  if (!many.row_step) return std::max(kRowUnit, writer.target().panel_width);
  if (many.depth_step.is(1)) return kRowUnit;
  const int64_t share = many.side.rows * writer.hint(writer.batch()) / writer.target().processors;
  const int64_t items = share / kChunk + 1;
  return std::clamp(round_up(share / items, kRowUnit), 2 * kRowUnit, kChunk);
}

// Declares `few`, which has its rows from `k` on, each along memory.
void fetch_few(ProductWriter& writer, const Factor& few) {
  loop::SourceWriter& out = writer.out();
  if (few.side.is_in_memory && few.depth_step.is(1))
    return writer.declare_in_memory("few", few, "0");
  const std::string pitch = cat(kDeepestChunk + 16);
  writer.stage(few, {few.rows, "0", "count"}, {writer.depth(), "k", "k_end"}, pitch);
  out.line("const kiln_operand few = {stage, ", pitch, ", 1};");
}

void multiply_chunk(ProductWriter& writer, const Factor& few, const Factor& many) {
  loop::SourceWriter& out = writer.out();
  out.line("kiln_clear_sums(sums, ", kPitch, ", count, row_end - row_begin);");
  out.block(cat("for (i64 k = 0; k < depth; k += ", kDeepestChunk, ')'), [&] {
    out.line("const i64 k_end = KILN_MIN(k + ", kDeepestChunk, ", depth);");
    fetch_few(writer, few);
    const auto stream = [&](std::string_view way, const std::string& step, const std::string& row,
                            const std::string& rows) {
      out.line("kiln_thin job = {0, ", step, ", ", rows, ", few, count, k_end - k, sums + (", row,
               " - row_begin), ", kPitch, "};");
      writer.take_address("job.many", many, row, "k");
      out.line("kiln_thin_", way, '_', writer.kernel().body[many.load].dtype, "(&job);");
    };
    if (!many.row_step) {
      return out.block("for (i64 row = row_begin; row < row_end; row += KILN_PANEL)",
                       [&] { stream("across", "KILN_PANEL", "row", "KILN_PANEL"); });
    }
    const bool along_depth = many.depth_step.is(1);
    stream(along_depth ? "along" : "across",
           out.index(along_depth ? many.row_step : many.depth_step), "row_begin",
           "row_end - row_begin");
  });
  writer.finish_sums(few, {few.rows, "0", "count"}, {many.rows, "row_begin", "row_end"},
                     cat(kPitch), kRowUnit);
}

}  // namespace

Expr thinness(const ProductWriter& writer) {
  const Factor& many = writer.factors()[1 - short_side(writer)];
  const Expr count = writer.extent(writer.factors()[short_side(writer)].rows);
  sym::Context& context = count.context();
  if (!can_stream(writer, many) || many.side.rows < kMany || writer.hint(writer.depth()) < kMany)
    return context.constant(0);
  return sym::min(sym::max(-count + (kFew + 1), context.constant(0)), context.constant(1));
}

Expr write_thin_product(ProductWriter& writer) {
  loop::SourceWriter& out = writer.out();
  const Factor& few = writer.factors()[short_side(writer)];
  const Factor& many = writer.factors()[1 - short_side(writer)];
  const int64_t unit = rows_in_an_item(writer, many);
  const Expr units = sym::ceil_div(writer.extent(many.rows), unit);
  out.line("f32* const sums = workspace + ", kSums, ';');
  out.line("const i64 count = ", out.index(writer.extent(few.rows)), ", units = ", out.index(units),
           ';');
  out.block("for (i64 item = begin; item < end;)", [&] {
    writer.locate(writer.batch(), "item / units");
    out.line("const i64 taken = KILN_MIN(KILN_MIN(end - item, units - item % units), ",
             kChunk / unit, ");");
    out.line("const i64 row_begin = item % units * ", unit,
             ", row_end = KILN_MIN(row_begin + taken * ", unit, ", ",
             out.index(writer.extent(many.rows)), ");");
    out.line("item += taken;");
    multiply_chunk(writer, few, many);
  });
  return writer.extent(writer.batch()) * units;
}

}  // namespace kiln::cpu
