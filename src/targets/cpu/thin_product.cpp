// The inner loops are in prelude/thin.c. An item is some of the long operand's rows.
#include "targets/cpu/thin_product.h"

#include <algorithm>

#include "base/integers.h"
#include "targets/cpu/decoded_loops.h"
#include "targets/cpu/digit_loops.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kMany = 32;  // rows and steps; with fewer, a tile does as well
constexpr int64_t kRowUnit = 16;
constexpr int64_t kChunk = kMostRowsAcross;  // rows between two visits to the epilogue
constexpr int64_t kPitch = kChunk + 16;
constexpr int64_t kDeepestChunk = 4096;
constexpr int64_t kStagedPitch = kDeepestChunk + 16;
constexpr int64_t kDecodedRows = 12;  // at a time, at most; the heights of all tiles divide it
static_assert(kFew * kStagedPitch <= kPanelRoom && kDecodedRows * kStagedPitch <= kStageRoom &&
              kChunk * kRowUnit <= kStageRoom);

// Whether it is a plain matrix, whose elements are only converted.
bool is_only_loaded(const ProductWriter& writer, const Factor& factor) {
  const auto& body = writer.kernel().body;
  if (!factor.row_step) return false;
  const DType stored = body[factor.load].dtype;
  int id = factor.value;
  // Each float type holds a signed byte.
  while (body[id].applies(ir::Op::kCast) &&
         (body[id].dtype == DType::kF32 || (stored == DType::kI8 && is_half(body[id].dtype))))
    id = body[id].arguments[0];
  return id == factor.load && (stored == DType::kF32 || stored == DType::kI8 || is_half(stored));
}

// Whether it is a plain matrix of signed bytes, whose rows are whole words.
bool is_pairs_of_bytes(const ProductWriter& writer, const Factor& factor) {
  return factor.row_step && writer.is_cast_of_load(factor) &&
         writer.kernel().body[factor.load].dtype == DType::kI8 &&
         sym::is_multiple(writer.extent(writer.depth()), 2) &&
         (!factor.depth_step.is(1) || sym::is_multiple(factor.row_step, 2));
}

bool can_stream(const ProductWriter& writer, const Factor& factor) {
  if (writer.densest_format() == Format::kShorts) return is_pairs_of_bytes(writer, factor);
  if (factor.side.fetch == Fetch::kDecoded)
    return !factor.side.runs_along_depth || factor.side.row_unit <= kDecodedRows;
  return factor.side.fetch == Fetch::kInPanels || is_only_loaded(writer, factor);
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
  if (many.side.fetch == Fetch::kInPanels) return std::max(kRowUnit, writer.target().panel_width);
  if (many.side.runs_along_depth) return kRowUnit;
  const int64_t unit = std::max(kRowUnit, many.side.row_unit);
  const int64_t share = many.side.rows * writer.hint(writer.batch()) / writer.target().processors;
  const int64_t items = share / kChunk + 1;
  return std::clamp(round_up(share / items, unit), std::max(2 * kRowUnit, unit), kChunk);
}

class ThinProduct {
 public:
  explicit ThinProduct(ProductWriter& writer)
      : writer_(writer),
        out_(writer.out()),
        few_(writer.factors()[short_side(writer)]),
        many_(writer.factors()[1 - short_side(writer)]),
        has_one_row_(writer.extent(few_.rows).is(1) && many_.side.row_unit == 1),
        has_digits_(has_one_row_ && many_.side.fetch == Fetch::kDecoded &&
                    !writer.decoder().runs().empty()),
        chunk_(has_digits_ ? writer.hint(writer.depth()) : kDeepestChunk),
        format_(choose_format()),
        together_(steps_in_a_word(format_)) {}

  Expr write() {
    const int64_t unit = rows_in_an_item(writer_, many_);
    const Expr units = sym::ceil_div(writer_.extent(many_.rows), unit);
    out_.line("f32* const sums = workspace + ", kSums, ';');
    out_.line("const i64 count = ", out_.index(writer_.extent(few_.rows)),
              ", units = ", out_.index(units), ';');
    out_.block("for (i64 item = begin; item < end;)", [&] {
      out_.line("const i64 matrix = item / units;");
      writer_.locate(writer_.batch(), "matrix");
      out_.line("const i64 taken = KILN_MIN(KILN_MIN(end - item, units - item % units), ",
                kChunk / unit, ");");
      out_.line("const i64 row_begin = item % units * ", unit,
                ", row_end = KILN_MIN(row_begin + taken * ", unit, ", ",
                out_.index(writer_.extent(many_.rows)), ");");
      out_.line("item += taken;");
      out_.line("kiln_clear_sums(sums, ", kPitch, ", count, row_end - row_begin);");
      out_.block(cat("for (i64 k = 0; k < depth; k += ", chunk_, ')'), [&] {
        out_.line("const i64 k_end = KILN_MIN(k + ", chunk_, ", depth);");
        fetch_few();
        many_.side.fetch == Fetch::kDecoded ? decode() : stream();
      });
      writer_.finish_sums(few_, {few_.rows, "0", "count"}, {many_.rows, "row_begin", "row_end"},
                          cat(kPitch), kRowUnit);
    });
    return writer_.extent(writer_.batch()) * units;
  }

 private:
  Format choose_format() const {
    if (writer_.densest_format() != Format::kPairs) return writer_.densest_format();
    if (!many_.side.runs_along_depth) return Format::kFloats;
    const Fetch fetch = writer_.side(many_, Format::kPairs).fetch;
    return fetch == Fetch::kInMemory || (fetch == Fetch::kDecoded && !has_one_row_)
               ? Format::kPairs
               : Format::kFloats;
  }

  // Declares `few`, which has its rows from `k` on, each along memory. A thread keeps what it has
  // staged from one range of items to the next, under the workspace's tag.
  void fetch_few() {
    if (writer_.side(few_, format_).fetch == Fetch::kInMemory && few_.side.runs_along_depth)
      return writer_.declare_in_memory("few", few_, "0", format_);
    const std::string staged = cat("workspace + ", kPanels);
    out_.block(cat("if (depth > ", chunk_, " || *(i64*)workspace != matrix + 1)"), [&] {
      writer_.stage(few_, {few_.rows, "0", "count"}, {writer_.depth(), "k", "k_end"}, staged,
                    kStagedPitch, format_);
      if (has_digits_) make_digits(writer_, "row_begin");
      out_.line("*(i64*)workspace = matrix + 1;");
    });
    out_.line("const kiln_operand few = {", staged, ", ", kStagedPitch, ", 1};");
  }

  void declare_job(const std::string& step, const std::string& row, const std::string& rows) {
    out_.line("kiln_thin job = {stage, ", step, ", ", rows, ", few, count, (k_end - k) / ",
              together_, ", sums + (", row, " - row_begin), ", kPitch, "};");
  }

  void run_job(std::string_view way, DType dtype) {
    out_.line("kiln_thin_", way, '_',
              format_ == Format::kPairs    ? "pairs"
              : format_ == Format::kShorts ? "shorts"
                                           : traits(dtype).name,
              "(&job);");
  }

  void stream() {
    const auto from = [&](std::string_view way, const std::string& step, const std::string& row,
                          const std::string& rows) {
      declare_job(step, row, rows);
      writer_.take_address("job.many", many_, row, "k");
      run_job(way, writer_.kernel().body[many_.load].dtype);
    };
    if (!many_.row_step) {
      return out_.block("for (i64 row = row_begin; row < row_end; row += KILN_PANEL)",
                        [&] { from("across", "KILN_PANEL", "row", "KILN_PANEL"); });
    }
    const bool along_depth = many_.depth_step.is(1);
    from(along_depth ? "along" : "across",
         out_.index(along_depth ? many_.row_step / together_ : many_.depth_step), "row_begin",
         "row_end - row_begin");
  }

  void decode() {
    if (!many_.side.runs_along_depth)
      return decode_and_add_steps(writer_, "row_begin", "row_end", kPitch);
    if (has_one_row_) return decode_and_multiply_rows(writer_, "row_begin", "row_end", chunk_);
    // Converting a byte for each tile costs less than staging it.
    if (format_ == Format::kFloats && is_only_loaded(writer_, many_)) return stream();
    // The rows of one tile stay in the nearest cache.
    const int64_t unit = many_.side.row_unit;
    const std::string rows =
        unit == 1 ? "kiln_tile_height(count)" : cat(kDecodedRows / unit * unit);
    const int64_t pitch =
        std::min(writer_.extent(writer_.depth())->hi, kDeepestChunk) / together_ + 16;
    out_.block(cat("for (i64 row = row_begin; row < row_end; row += ", rows, ')'), [&] {
      out_.line("const i64 stop = KILN_MIN(row + ", rows, ", row_end);");
      decode_rows(writer_, "row", "stop", pitch, format_, kDeepestChunk);
      declare_job(cat(pitch), "row", "stop - row");
      run_job("along", DType::kF32);
    });
  }

  ProductWriter& writer_;
  loop::SourceWriter& out_;
  const Factor& few_;
  const Factor& many_;
  bool has_one_row_;
  bool has_digits_;
  int64_t chunk_;  // of the depth
  Format format_;
  int64_t together_;  // steps in a word
};

}  // namespace

Expr thinness(const ProductWriter& writer) {
  const Factor& many = writer.factors()[1 - short_side(writer)];
  const Expr count = writer.extent(writer.factors()[short_side(writer)].rows);
  sym::Context& context = count.context();
  const Fetch of_few = writer.factors()[short_side(writer)].side.fetch;
  if (!can_stream(writer, many) || of_few == Fetch::kDecoded || many.side.rows < kMany ||
      writer.hint(writer.depth()) < kMany)
    return context.constant(0);
  return sym::min(sym::max(-count + (kFew + 1), context.constant(0)), context.constant(1));
}

Expr write_thin_product(ProductWriter& writer) { return ThinProduct(writer).write(); }

}  // namespace kiln::cpu
