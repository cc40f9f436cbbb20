// The loops are in prelude/heads.cu and prelude/ranks.cu. A kernel only says where its tensors are.
#include "targets/cuda/calls.h"

#include <algorithm>

#include "base/integers.h"

namespace kiln::cuda {
namespace {

using loop::Source;
using loop::SourceWriter;

const ir::Node& result_of(const ir::Node& call) { return *call.graph->nodes()[call.id + 1]; }

void require(SourceWriter& out, const ir::Node& call, const std::string& condition,
             std::string_view complaint) {
  out.line("if (!(", condition, ")) { fail(", quoted(complaint), ", ", quoted(call.origin.op),
           "); return; }");
}

Source finish_call(SourceWriter& out, std::string_view kind, int threads, Expr blocks) {
  Source source = out.take_body();
  source.kind = kind;
  source.width = threads;
  source.work = blocks;
  source.needs_products = source.waits = true;
  return source;
}

// A block works on one part of one head of one sample.
class Attention {
 public:
  Attention(const ir::Node& call, SourceWriter& out)
      : call_(call),
        arguments_(call.call->arguments),
        query_(arguments_[0].layout.value().sizes),
        key_(arguments_[1].layout.value().sizes),
        out_(out) {}

  Source write() {
    constexpr int kThreads = 128;
    constexpr int64_t kWidestInFewRegisters = 64;
    if (const Expr values = arguments_[2].layout.value().sizes[2]; values != key_[2])
      require(out_, call_, out_.index(values - key_[2]) + " == 0",
              "the keys and the values differ in length");
    const Expr heads = query_[0] * query_[1];
    out_.line("const i64 number = block % (u32)(", out_.index(query_[1]),
              "), sample = block % (u32)(", out_.index(heads), ") / (u32)(", out_.index(query_[1]),
              "), part = block / (u32)(", out_.index(heads), ");");
    out_.line("const Head<", mask_type(), "> head{", operands({0, 1, 2}), ", ", mask(3), ", (i32)(",
              out_.index(query_[2]), "), (i32)(", out_.index(key_[2]), "), (f32)",
              loop::literal({arguments_[4].expr->value}, DType::kF64), "};");
    Expr parts = sym::ceil_div(query_[2], kQueriesInABlock);
    const bool is_backward = call_.heavy == ir::Heavy::kAttentionBackward;
    write_modifier();
    if (is_backward) {
      out_.line("AttentionBackward", parameters(), "{head, modifier, ", operands({6, 7, 8}), ", ",
                mask(9), "}.run(part, ", results(3), ");");
      parts = parts + sym::ceil_div(key_[2], kQueriesInABlock);
    } else {
      // Under a causal mask the last queries take longest, so they go first.
      out_.line("Attention", parameters(), "{head, modifier}.run((", out_.index(parts - 1),
                " - part) * ", kQueriesInABlock, ", ", results(2), ");");
    }
    Source source = finish_call(out_, "attention", kThreads, heads * parts);
    // Twice as many blocks then fit a multiprocessor, and narrow heads spill little.
    source.limits_registers = is_backward && query_[3]->hi <= kWidestInFewRegisters;
    return source;
  }

 private:
  bool has_mask() const { return arguments_[3].layout.has_value(); }

  std::string_view mask_type() const {
    return loop::memory_type(call_.operands[has_mask() ? arguments_[3].number : 0]->dtype);
  }

  // The text's own names hide the kernel's, so their values pass through others.
  void write_function(std::string_view name, const Argument& function) {
    const std::vector<Argument>& tensors = function.items.at(1).items;
    const std::vector<Argument>& sizes = function.items.at(2).items;
    out_.block(cat("const auto ", name,
                   " = [&](f32& result, i32 query, i32 key, f32 score, f32 slope, i32 is_seen)"),
               [&] {
                 out_.line("const i32 head = sample * (", out_.index(query_[1]), ") + number;");
                 for (size_t k = 0; k < tensors.size(); ++k) {
                   out_.line("const auto* const tensor", k, " = ",
                             out_.add_pointer(call_.operands[tensors[k].number], false), " + (",
                             out_.index(tensors[k].layout.value().offset), ");");
                 }
                 for (size_t k = 0; k < sizes.size(); ++k)
                   out_.line("const i64 size", k, " = ", out_.index(sizes[k].expr), ';');
                 out_.block("", [&] {
                   for (size_t k = 0; k < tensors.size(); ++k)
                     out_.line("const auto* const p", k, " = tensor", k, ';');
                   for (size_t k = 0; k < sizes.size(); ++k)
                     out_.line("const i64 s", k, " = size", k, ';');
                   out_.lines(function.items[0].text);
                 });
               });
    out_.line(';');
  }

  void write_modifier() {
    if (arguments_.back().kind != Argument::Kind::kList)
      return out_.line("const Unmodified modifier{};");
    const std::vector<Argument>& parts = arguments_.back().items;
    write_function("function", parts.at(1));
    if (parts.size() > 2) write_function("derivative", parts[2]);
    const auto spans = [&](const Argument& own) {
      return rows(call_.operands[own.number], own.layout.value(), false);
    };
    out_.line("const auto modifier = modified_by(function, ",
              parts.size() > 2 ? "derivative, " : "function, ", spans(parts[0].items.front()), ", ",
              spans(parts[0].items.back()), ");");
  }

  std::string parameters() const {
    return cat('<', call_.operands[0]->dtype == DType::kF16 ? "kF16" : "kBf16", ", ", query_[3],
               ", ", has_mask() ? 1 : 0, ", ", arguments_[5].expr, ", ", mask_type(),
               ", decltype(modifier)>");
  }

  std::string rows(const ir::Node* value, const Layout& layout, bool is_written) {
    const std::string pointer = out_.add_pointer(value, is_written);
    const Expr group = layout.sizes[1].is(1) ? query_[1] : query_[1] / layout.sizes[1];
    return cat('{', pointer, " + (", out_.index(layout.offset), ") + sample * (",
               out_.index(layout.strides[0]), ") + number / (", out_.index(group), ") * (",
               out_.index(layout.strides[1]), "), ", out_.index(layout.strides[2]), '}');
  }

  std::string operands(const std::vector<size_t>& positions) {
    return join(positions, ", ", [&](size_t k) {
      return rows(call_.operands[arguments_[k].number], arguments_[k].layout.value(), false);
    });
  }

  std::string mask(size_t k) {
    if (!has_mask()) return "{}";
    const std::string start = operands({k});
    return cat('{', start, ", (i32)(", out_.index(arguments_[k].layout.value().sizes[3]), ")}");
  }

  // Those that nothing reads have left the graph.
  std::string results(size_t count) {
    std::vector<std::string> all(count, "{}");
    for (const ir::Node* node : results_of(call_)) {
      all.at(node->number) = rows(node, {node->shape, node->strides.value(), query_[0] * 0}, true);
    }
    return join(all);
  }

  const ir::Node& call_;
  const std::vector<Argument>& arguments_;
  const Shape& query_;
  const Shape& key_;
  SourceWriter& out_;
};

Source selection(const ir::Node& call, SourceWriter& out) {
  const Layout& rows = call.call->arguments[0].layout.value();
  const ir::Node& chosen = result_of(call);
  const int threads = static_cast<int>(power_of_two(rows.sizes[1]->hint / 2, 32, 1024));
  const std::string keys = out.add_pointer(call.operands[0], false);
  out.line("const i64 length = ", out.index(rows.sizes[1]),
           ", count = ", out.index(chosen.shape[1]), ';');
  require(out, call, "count <= length", "k is larger than the dimension");
  out.line("select_row<", threads, ", ",
           join(std::span(call.call->arguments).subspan(1), ", ",
                [](const Argument& flag) { return flag.expr; }),
           ">(", keys, " + (", out.index(rows.offset), ") + block * length, length, ",
           out.add_pointer(&chosen, true), " + block * count, count);");
  return finish_call(out, "selection", threads, rows.sizes[0]);
}

}  // namespace

Source write_call(const ir::Node& call) {
  SourceWriter out({.context = &context_of(&call)});
  out.line("wait_for_earlier_kernels();");
  return call.heavy == ir::Heavy::kSort ? selection(call, out) : Attention(call, out).write();
}

}  // namespace kiln::cuda
