// The loops of a kernel that sums the products of two operands, such as a convolution.
//
// An axis that only one operand depends on counts among that operand's rows, a reduced axis is
// depth, and the others are batches. An item is a block of each operand's rows. One operand is
// packed into panels, unless it lies so; the other is broadcast from where it lies, a slab at a
// time. An operand that is not a plain matrix of floats, such as the windows of a padded image, is
// first computed a piece at a time. The rest of the kernel runs on each slab of sums as soon as
// that is complete.
#include "cpu/product.h"

#include <algorithm>
#include <ranges>

#include "cpu/blocking.h"
#include "cpu/generate.h"
#include "cpu/statements.h"
#include "kernel/axes.h"

namespace kiln::cpu {
namespace {

using kernel::Code;
using kernel::Instruction;
using kernel::Kernel;
using kernel::kNone;
using Names = Statements::Names;

// Counted together, outermost first.
using Axes = std::vector<int>;

// The positions from `begin` to `end`, which are names in C.
struct Range {
  const Axes& axes;
  std::string begin;
  std::string end;
};

struct Operand {
  int value = kNone;
  Axes rows;
  int load = kNone;  // its only one
  // Of that load; null unless it reads a plain matrix.
  Expr row_step;
  Expr depth_step;
  Side side{};
};

// The workspace, in floats.
constexpr int64_t kPanels = 16;  // after a tag that says which item's they are
constexpr int64_t kSums = kPanels + kPanelRoom;
constexpr int64_t kStage = kSums + kSumRoom;
constexpr int64_t kStagePitch = std::max(kDeepest, kWidest) + 16;
constexpr int64_t kStrips = kStage + kPiece * kStagePitch;
static_assert((kStrips + kSlab * kDeepest) * sizeof(float) <= kWorkspaceBytes);

class Generator {
 public:
  Generator(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        sweeps_(kernel),
        out_(kernel),
        lanes_(target.vector_bytes / 4),
        panel_(target.panel_width()) {
    sum_ = static_cast<int>(std::ranges::find(kernel.body, Code::kReduce, &Instruction::code) -
                            kernel.body.begin());
    broadcast_.value = kernel.body[sum_].arguments[0];
    packed_.value = kernel.body[sum_].arguments[1];
    for (int axis = 0; axis < std::ssize(kernel.axes); ++axis) {
      const bool left = sweeps_.depends_on(broadcast_.value, axis);
      const bool right = sweeps_.depends_on(packed_.value, axis);
      Axes& rows = left ? broadcast_.rows : packed_.rows;
      (kernel.axes[axis].reduced ? depth_ : (left == right ? batch_ : rows)).push_back(axis);
    }
    examine(broadcast_);
    examine(packed_);
    (distance_in_result(broadcast_) < distance_in_result(packed_) ? broadcast_ : packed_)
        .side.leads_result = true;
    const Expr depth = extent(depth_);
    const auto plan = [&](const Operand& broadcast, const Operand& packed) {
      return choose_blocking(broadcast.side, packed.side, hint(depth), depth.constant().has_value(),
                             hint(extent(batch_)), target);
    };
    if (plan(packed_, broadcast_).cycles < plan(broadcast_, packed_).cycles)
      std::swap(broadcast_, packed_);
    blocking_ = plan(broadcast_, packed_);
  }

  kernel::Source run() {
    const Expr down = block_count(broadcast_, blocking_.broadcast);
    const Expr across = block_count(packed_, blocking_.packed);
    const int64_t parts = blocking_.parts;
    out_.line("f32* const stage = workspace + ", kStage, ';');
    out_.line("const i64 depth = ", out_.index(extent(depth_)), ", down = ", out_.index(down),
              ", across = ", out_.index(across), ';');
    out_.block("for (i64 part = begin; part < end; ++part)", [&] {
      out_.line("const i64 item = part / ", parts, ';');
      locate(batch_, "item / down / across");
      // Neighbouring items share the larger operand.
      const bool shares_packed = packed_.side.rows > broadcast_.side.rows;
      deal("row", broadcast_, blocking_.broadcast,
           shares_packed ? "item % down" : "item / across % down", "down");
      deal("column", packed_, blocking_.packed,
           shares_packed ? "item / down % across" : "item % across", "across");
      out_.line("const i64 columns = column_end - column_begin, pitch = (columns + ", lanes_ - 1,
                ") & ", -lanes_, ';');
      out_.line("const i64 slabs = (row_end - row_begin + ", kSlab - 1, ") / ", kSlab, ';');
      const auto edge = [&](int next) {
        return cat("row_begin + (part % ", parts, " + ", next, ") * slabs / ", parts, " * ", kSlab);
      };
      out_.block(cat("for (i64 k = 0; k == 0 || k < depth; k += ", blocking_.depth, ')'), [&] {
        out_.line("const i64 k_end = KILN_MIN(k + ", blocking_.depth,
                  ", depth), steps = k_end - k;");
        declare_panels();
        out_.block(cat("for (i64 slab = ", edge(0), "; slab < ", edge(1), "; slab += ", kSlab, ')'),
                   [&] { multiply_slab(); });
      });
    });
    kernel::Source& source = out_.source();
    const Expr rows = extent(broadcast_.rows);
    const Expr columns = extent(packed_.rows);
    source.kind = "product";
    source.work = extent(batch_) * down * across * parts;
    source.cost = extent(batch_) * (rows * columns * (extent(depth_) / 2 + 10) +
                                    (rows + columns) * extent(depth_) * 4);
    source.needs_products = true;
    return finish(kernel_, out_, lanes_);
  }

 private:
  static int64_t hint(Expr size) { return std::max<int64_t>(size->hint, 1); }

  Expr extent(const Axes& axes) const {
    Expr total = kernel_.context->constant(1);
    for (const int axis : axes) total = total * kernel_.axes[axis].extent;
    return total;
  }

  Expr stride(int access, int axis) const {
    return kernel::stride_along(kernel_.body[access].expr, kernel_.axes[axis].variable);
  }

  bool runs_along(int access, const Axes& axes) const {
    const Expr step = access != kNone && !axes.empty() ? stride(access, axes.back()) : Expr();
    return step && step.is(1);
  }

  // Null unless the axes, counted together, move the address evenly.
  Expr even_step(int access, const Axes& axes) const {
    if (axes.empty()) return {};
    const Expr step = stride(access, axes.back());
    for (size_t k = 0; step && k + 1 < axes.size(); ++k) {
      if (stride(access, axes[k]) !=
          stride(access, axes.back()) *
              extent({axes.begin() + static_cast<ptrdiff_t>(k) + 1, axes.end()}))
        return {};
    }
    return step;
  }

  // Whether its load reads [panels, depth, a panel's rows].
  bool lies_in_panels(const Operand& operand) const {
    const Expr panel = kernel_.context->constant(panel_);
    if (operand.load != operand.value || even_step(operand.load, depth_) != panel ||
        !kernel::dependencies(kernel_.body[operand.load]).empty())
      return false;
    Expr inside = kernel_.context->constant(1);
    bool is_past_panel = false;
    for (const int axis : operand.rows | std::views::reverse) {
      if (stride(operand.load, axis) != (is_past_panel ? inside * extent(depth_) : inside))
        return false;
      inside = inside * kernel_.axes[axis].extent;
      is_past_panel |= inside == panel;
    }
    return is_past_panel;
  }

  void examine(Operand& operand) const {
    std::vector<int> loads = sweeps_.needed({operand.value}, [](int) { return false; });
    std::erase_if(loads, [&](int id) { return kernel_.body[id].code != Code::kLoad; });
    if (loads.size() == 1) {
      operand.load = loads[0];
      std::ranges::stable_sort(operand.rows, std::greater(), [&](int axis) {
        const Expr step = stride(operand.load, axis);
        return step ? step->hint : sym::kInfinity;
      });
    }
    const bool along_depth = runs_along(operand.load, depth_);
    const bool along_rows = runs_along(operand.load, operand.rows);
    if ((along_depth || along_rows) && kernel::dependencies(kernel_.body[operand.load]).empty() &&
        even_step(operand.load, operand.rows) && even_step(operand.load, depth_)) {
      operand.row_step = even_step(operand.load, operand.rows);
      operand.depth_step = even_step(operand.load, depth_);
    }
    // Of two ways to fetch, the one with longer runs.
    const auto run = [&](const Axes& axes) { return kernel_.axes[axes.back()].extent->hint; };
    const bool prefers_rows =
        along_rows && (!along_depth || (!operand.row_step && run(operand.rows) > run(depth_)));
    operand.side = {.rows = hint(extent(operand.rows)),
                    .is_in_memory = operand.row_step && operand.load == operand.value,
                    .runs_along_depth = !prefers_rows,
                    .is_in_panels = lies_in_panels(operand)};
  }

  // How far apart neighbouring rows are in the first result.
  int64_t distance_in_result(const Operand& operand) const {
    const auto store = std::ranges::find(kernel_.body, Code::kStore, &Instruction::code);
    if (store == kernel_.body.end() || operand.rows.empty()) return sym::kInfinity;
    const Expr step = stride(static_cast<int>(store - kernel_.body.begin()), operand.rows.back());
    return step ? step->hint : sym::kInfinity;
  }

  Expr block_count(const Operand& operand, const Cut& cut) const {
    const Expr needed = sym::ceil_div(extent(operand.rows), cut.most);
    return sym::max(sym::ceil_div(needed, cut.count), kernel_.context->constant(1)) * cut.count;
  }

  void deal(std::string_view name, const Operand& operand, const Cut& cut, std::string_view block,
            std::string_view blocks) {
    const std::string rows = out_.index(extent(operand.rows));
    const std::string units = out_.index(sym::ceil_div(extent(operand.rows), cut.unit));
    const auto edge = [&](int next) {
      return cat("KILN_MIN((", block, " + ", next, ") * (", units, ") / ", blocks, " * ", cut.unit,
                 ", ", rows, ')');
    };
    out_.line("const i64 ", name, "_begin = ", edge(0), ", ", name, "_end = ", edge(1), ';');
  }

  // Declares the axes' variables.
  void locate(const Axes& axes, const std::string& position) {
    Shape extents;
    for (const int axis : axes) extents.push_back(kernel_.axes[axis].extent);
    const Exprs parts =
        unflatten(kernel_.context->index(sym::Role::kLane, 0, extent(axes)), extents);
    for (size_t k = 0; k < axes.size(); ++k)
      out_.line("i64 a", axes[k], " = ",
                out_.index(parts[k], [&](Expr) { return cat('(', position, ')'); }), ';');
  }

  template <typename IsReady>
  void write(Statements& statements, const std::vector<int>& goals, Names& names,
             IsReady is_ready) {
    for (const int id : sweeps_.needed(goals, [&](int other) { return !names[other].empty(); })) {
      if (is_ready(id)) statements.write(id, names);
    }
  }

  // Whether vectors may start anywhere along the axis, and so overlap at the end of a run.
  bool is_plain_copy(int value, int axis) const {
    const Operand& operand = value == packed_.value ? packed_ : broadcast_;
    const std::vector<int> all = sweeps_.needed({value}, [](int) { return false; });
    return runs_along(operand.load, {axis}) && std::ranges::none_of(all, [&](int id) {
             return id != operand.load && kernel_.body[id].expr && sweeps_.depends_on(id, axis);
           });
  }

  // Computes `goals` over a rectangle, with vectors along `inner`. With `fills`, the one goal goes
  // to the buffer; otherwise the buffer holds the sums.
  void walk(const Range& outer, const Range& inner, std::string_view buffer, std::string_view pitch,
            const std::vector<int>& goals, bool fills) {
    const int axis = inner.axes.empty() ? kNone : inner.axes.back();
    const Expr length = extent(axis == kNone ? Axes() : Axes{axis});
    const std::string a = axis == kNone ? "0" : cat('a', axis);
    const auto body = [&](int width, Names names) {
      Statements statements(kernel_, out_, axis, width);
      const std::string place = cat("cell + ", a);
      if (!fills) names[sum_] = width > 1 ? cat("load_f32(", place, ')') : cat("cell[", a, ']');
      write(statements, goals, names, [](int) { return true; });
      if (fills)
        out_.line(width > 1 ? "store_f32(" : "*(", place, width > 1 ? ", " : ") = (",
                  statements.as_vector(goals[0], names), ");");
    };
    out_.block(cat("for (i64 o = ", outer.begin, "; o < ", outer.end, "; ++o)"), [&] {
      locate(outer.axes, "o");
      out_.block(cat("for (i64 i = ", inner.begin, "; i < ", inner.end, ";)"), [&] {
        locate(inner.axes, "i");
        out_.line("f32* const cell = ", buffer, " + (o - ", outer.begin, ") * ", pitch, " + (i - ",
                  inner.begin, ") - ", a, ';');
        out_.line("const i64 stop = KILN_MIN(", out_.index(length), ", ", a, " + ", inner.end,
                  " - i);");
        out_.line("i += stop - ", a, ';');
        Names names(kernel_.body.size());
        if (axis == kNone) return body(1, names);
        Statements scalars(kernel_, out_, axis, 1);
        write(scalars, goals, names, [&](int id) { return !sweeps_.depends_on(id, axis); });
        const std::string vectors =
            cat("for (; ", a, " + ", lanes_, " <= stop; ", a, " += ", lanes_, ')');
        // Each range that vectors run along starts at a multiple of the lanes.
        if (sym::is_multiple(length, lanes_))
          return out_.block(vectors, [&] { body(lanes_, names); });
        if (fills && is_plain_copy(goals[0], axis)) {
          out_.block(cat("if (stop - ", a, " >= ", lanes_, ") for (;; ", a, " = KILN_MIN(", a,
                         " + ", lanes_, ", stop - ", lanes_, "))"),
                     [&] {
                       body(lanes_, names);
                       out_.line("if (", a, " + ", lanes_, " == stop) break;");
                     });
          return out_.block(cat("else for (; ", a, " < stop; ++", a, ')'), [&] { body(1, names); });
        }
        out_.block(cat("for (; ", a, " < stop; ++", a, ')'), [&] {
          if (length->hi >= lanes_) {
            out_.block(cat("if (", a, " % ", lanes_, " == 0) ", vectors),
                       [&] { body(lanes_, names); });
            out_.line("if (", a, " == stop) break;");
          }
          body(1, names);
        });
      });
    });
  }

  // Of its load, in a scope of its own.
  void take_address(std::string_view target, const Operand& operand, const std::string& row,
                    const std::string& step) {
    out_.block("", [&] {
      locate(operand.rows, row);
      locate(depth_, step);
      out_.line(target, " = (void*)(",
                Statements(kernel_, out_, kNone, 1).address(operand.load, {}), ");");
    });
  }

  // Declares `from`, which has these rows of the operand at the block's depth.
  void fetch(const Operand& operand, const std::string& begin, const std::string& end,
             int64_t most) {
    if (operand.side.is_in_memory) {
      out_.line("kiln_operand from = {0, ", out_.index(operand.row_step), ", ",
                out_.index(operand.depth_step), "};");
      return take_address("from.at", operand, begin, "k");
    }
    const Range rows{operand.rows, begin, end};
    const Range steps{depth_, "k", "k_end"};
    if (operand.side.runs_along_depth) {
      // Not a power of two, at which the rows would share sets of the cache.
      const std::string pitch = cat(blocking_.depth + 16);
      walk(rows, steps, "stage", pitch, {operand.value}, true);
      out_.line("const kiln_operand from = {stage, ", pitch, ", 1};");
    } else {
      walk(steps, rows, "stage", cat(most), {operand.value}, true);
      out_.line("const kiln_operand from = {stage, 1, ", most, "};");
    }
  }

  void pack() {
    const int64_t piece = packed_.side.is_in_memory ? kWidest : kPiece;
    out_.block(cat("for (i64 piece = column_begin; piece < column_end; piece += ", piece, ')'),
               [&] {
                 out_.line("const i64 piece_end = KILN_MIN(piece + ", piece, ", column_end);");
                 fetch(packed_, "piece", "piece_end", piece);
                 out_.line(
                     "kiln_pack(from, piece_end - piece, steps, kiln_packed_panels(panels.at + "
                     "(piece - column_begin) * steps, steps));");
               });
  }

  void declare_panels() {
    if (packed_.side.is_in_panels) {
      out_.line("kiln_panels panels = kiln_packed_panels(0, depth);");
      return take_address("panels.at", packed_, "column_begin", "k");
    }
    out_.line("const kiln_panels panels = kiln_packed_panels(workspace + ", kPanels, ", steps);");
    out_.block(blocking_.parts > 1 ? "if (*(i64*)workspace != item + 1)" : "", [&] { pack(); });
    out_.line("*(i64*)workspace = item + 1;");
  }

  // The last whole slab asks for the panels that follow these: the deeper ones, or else the next.
  void look_ahead_to_panels() {
    if (!packed_.side.is_in_panels) return;
    out_.line(
        "if (slab + 2 * ", kSlab, " > row_end && (slab + ", kSlab,
        " <= row_end || slab == row_begin)) ahead.panels = panels.at + (k_end < depth ? steps * ",
        panel_, " : columns * depth - k * ", panel_, ");");
  }

  // The next slab, which may be the first at the next depth.
  void look_ahead() {
    out_.line("kiln_ahead ahead = {0};");
    if (!broadcast_.row_step) return;
    out_.line(
        "const i64 next = slab_end < row_end ? slab_end : row_begin, next_k = slab_end < row_end ? "
        "k : k_end;");
    out_.block("if (next_k < depth)", [&] {
      const int bytes = bytes_of(kernel_.body[broadcast_.load].dtype);
      out_.line("ahead = (kiln_ahead){0, ", out_.index(broadcast_.row_step * bytes), ", ",
                out_.index(broadcast_.depth_step * bytes), ", KILN_MIN(row_end - next, ", kSlab,
                ")};");
      take_address("ahead.at", broadcast_, "next", "next_k");
    });
  }

  void multiply_slab() {
    out_.line("const i64 slab_end = KILN_MIN(slab + ", kSlab, ", row_end);");
    out_.line("f32* const sums = workspace + ", kSums, " + (depth > ", blocking_.depth,
              " ? (slab - row_begin) * pitch : 0);");
    fetch(broadcast_, "slab", "slab_end", kSlab);
    look_ahead();
    look_ahead_to_panels();
    out_.line(
        "kiln_multiply(from, slab_end - slab, panels, columns, steps, "
        "kiln_plain_panels(sums, pitch), k != 0, workspace + ",
        kStrips, ", ahead);");
    out_.line("if (k_end < depth) continue;");
    const Range rows{broadcast_.rows, "slab", "slab_end"};
    const Range columns{packed_.rows, "column_begin", "column_end"};
    if (!broadcast_.side.leads_result)
      return walk(rows, columns, "sums", "pitch", sweeps_.row_goals(), false);
    out_.line("kiln_transpose(sums, pitch, slab_end - slab, pitch, stage, ", kSlab, ");");
    walk(columns, rows, "stage", cat(kSlab), sweeps_.row_goals(), false);
  }

  const Kernel& kernel_;
  kernel::Sweeps sweeps_;
  kernel::SourceWriter out_;
  int lanes_;
  int64_t panel_;
  int sum_;
  Axes batch_;
  Axes depth_;
  Operand broadcast_;
  Operand packed_;
  Blocking blocking_{};
};

}  // namespace

kernel::Source generate_product(const Kernel& kernel, const Target& target) {
  return Generator(kernel, target).run();
}

}  // namespace kiln::cpu
