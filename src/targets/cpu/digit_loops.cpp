#include "targets/cpu/digit_loops.h"

#include <numeric>

#include "base/integers.h"

namespace kiln::cpu {
namespace {

// The digits take little more room than the row's floats do.
static_assert(5 * kMostRunsInARow * kRunSteps / 2 <= kPanelRoom);

constexpr int64_t kLeastBytesAhead = 8192;
constexpr int64_t kLinesAskedForInARun = 12;

// These count the runs of a row, and the blocks in which each lane has one.
struct Counts {
  explicit Counts(ProductWriter& writer)
      : in_unit(std::ssize(writer.decoder().runs())),
        runs(writer.hint(writer.depth()) / kRunSteps),
        blocks(ceil_div(runs, writer.lanes())) {}

  int64_t in_unit;
  int64_t runs;
  int64_t blocks;
};

// `inexact` starts with its length.
void declare_digits(ProductWriter& writer, const Counts& counts) {
  writer.out().line("kiln_digits* const digits = (kiln_digits*)(workspace + ", kPanels,
                    " + depth);");
  writer.out().line("i32* const inexact = (i32*)(digits + ", counts.blocks, ");");
}

// Points `scales[r]` to the row's scales, and gives how many runs share each.
int64_t find_scales(ProductWriter& writer, const Counts& counts, const EachRow& each_row) {
  loop::SourceWriter& out = writer.out();
  Decoder& decoder = writer.decoder();
  out.line("const f32* scales[", kRowsWithDigits, "];");
  if (decoder.spreads()) {
    each_row([&] {
      writer.locate(decoder.outer_depth(), "0");
      out.line("scales[r] = &", decoder.write_scale("r", "0"), ';');
    });
    return counts.in_unit;
  }
  const int64_t sharing = std::gcd(counts.in_unit * decoder.units_with_one_scale(), writer.lanes());
  out.line("f32 found[", kRowsWithDigits, "][", counts.runs / sharing + writer.lanes(), "];");
  each_row([&] {
    out.block(cat("for (i64 n = 0; n < ", counts.runs / sharing, "; ++n)"), [&] {
      writer.locate(decoder.outer_depth(), cat("n * ", sharing / counts.in_unit));
      const std::string scale = decoder.write_scale("r", "0");
      out.line("found[r][n] = ", scale, ';');
    });
    out.line("scales[r] = found[r];");
  });
  return sharing;
}

}  // namespace

void make_digits(ProductWriter& writer, const std::string& first_row) {
  loop::SourceWriter& out = writer.out();
  const Counts counts(writer);
  declare_digits(writer, counts);
  out.line("inexact[0] = 0;");
  // The last block steps back to stay inside the row, so its first lanes must count for nothing.
  out.line("store_f32(digits[", counts.blocks - 1, "].power, splat_f32(0));");
  // Memory would be idle meanwhile, so the first rows are asked for.
  out.line("const u8* first_runs;");
  out.block("", [&] {
    writer.locate(writer.decoder().outer_rows(), first_row);
    writer.locate(writer.decoder().outer_depth(), "0");
    out.line("first_runs = ", writer.decoder().address_of_runs(), ';');
  });
  const int64_t lines = counts.in_unit * kLinesAskedForInARun;
  const int64_t whole = counts.runs / writer.lanes() * writer.lanes();
  out.block(cat("for (i64 u = 0; u < ", counts.runs / counts.in_unit, "; ++u)"), [&] {
    out.line("const f32* const unit = workspace + ", kPanels, " + u * ", writer.decoder().steps(),
             ';');
    out.line("const i64 run = u * ", counts.in_unit, ", lane = run % ", writer.lanes(),
             " + (run < ", whole, " ? 0 : ", counts.blocks * writer.lanes() - counts.runs, ");");
    out.line("kiln_digits* const block = digits + run / ", writer.lanes(), ';');
    out.line("KILN_UNROLLED for (int n = 0; n < ", lines,
             "; ++n) __builtin_prefetch(first_runs + (u * ", lines, " + n) * KILN_LINE, 0, 2);");
    out.line("int is_exact = 1;");
    for (int k = 0; const NibbleRun& run : writer.decoder().runs())
      out.line("is_exact &= kiln_make_digits(unit + ", run.low_step, ", unit + ", run.high_step,
               ", ", run.zero, ", block, lane + ", k++, ");");
    out.line("if (is_exact) continue;");
    out.line("inexact[++inexact[0]] = u;");
    out.line("for (int n = 0; n < ", counts.in_unit, "; ++n) block->power[lane + n] = 0;");
  });
}

void multiply_digits(ProductWriter& writer, const EachRow& each_row,
                     const std::function<void()>& multiply_as_floats) {
  loop::SourceWriter& out = writer.out();
  Decoder& decoder = writer.decoder();
  const Counts counts(writer);
  declare_digits(writer, counts);
  const int64_t sharing = find_scales(writer, counts, each_row);
  out.line("const u8* rows[", kRowsWithDigits, "];");
  each_row([&] {
    writer.locate(decoder.outer_depth(), "0");
    out.line("rows[r] = ", decoder.address_of_runs(), ';');
  });
  const Expr row_bytes = decoder.source_step(decoder.outer_rows());
  const Expr least = writer.kernel().context->constant(kLeastBytesAhead);
  const Expr ahead = row_bytes ? sym::max(row_bytes * kRowsWithDigits, least) : least;
  out.block(cat("for (i64 block = 0; block < ", counts.blocks, "; ++block)"), [&] {
    out.line("const u64 run = KILN_MIN(block * ", writer.lanes(), ", ",
             counts.runs - writer.lanes(), ");");
    out.line("KILN_UNROLLED for (int r = 0; r < ", kRowsWithDigits,
             "; ++r) totals[r] = kiln_add_runs(rows[r] + run * ", kRunSteps / 2, ", ",
             out.index(ahead), ", scales[r] + run / ", sharing, ", ", sharing,
             ", digits + block, totals[r]);");
  });
  out.block("for (i64 listed = 1; listed <= inexact[0]; ++listed)", [&] {
    out.line("const i64 u = inexact[listed];");
    writer.locate(decoder.outer_depth(), "u");
    multiply_as_floats();
  });
}

}  // namespace kiln::cpu
