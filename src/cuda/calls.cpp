// The loops are in prelude/heads.cu and prelude/ranks.cu. A kernel only says where its tensors are.
#include "cuda/calls.h"

#include <algorithm>

#include "base/integers.h"
#include "ir/kernel_calls.h"

namespace kiln::cuda {
namespace {

using kernel::Source;
using kernel::SourceWriter;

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

Source attention(const ir::Node& call, SourceWriter& out) {
  constexpr int kThreads = 128;
  const std::vector<Argument>& arguments = call.call->arguments;
  const Shape& query = arguments[0].layout.value().sizes;
  const Shape& key = arguments[1].layout.value().sizes;
  const bool has_mask = arguments[3].layout.has_value();
  const ir::Node& result = result_of(call);
  if (const Expr values = arguments[2].layout.value().sizes[2]; values != key[2])
    require(out, call, out.index(values - key[2]) + " == 0",
            "the keys and the values differ in length");
  const auto rows = [&](const ir::Node* value, const Layout& layout) {
    const std::string pointer = out.add_pointer(value, value == &result);
    const Expr group = layout.sizes[1].is(1) ? query[1] : query[1] / layout.sizes[1];
    return cat('{', pointer, " + (", out.index(layout.offset), ") + sample * (",
               out.index(layout.strides[0]), ") + number / (", out.index(group), ") * (",
               out.index(layout.strides[1]), "), ", out.index(layout.strides[2]), '}');
  };
  std::array<std::string, 4> operands{"", "", "", "{}"};
  for (size_t k = 0; k < operands.size(); ++k) {
    if (const auto& layout = arguments[k].layout)
      operands[k] = rows(call.operands[arguments[k].number], *layout);
  }
  const std::string_view mask_type =
      kernel::memory_type(call.operands[has_mask ? arguments[3].number : 0]->dtype);
  const Expr heads = query[0] * query[1];
  const Expr parts = sym::ceil_div(query[2], ir::attention::kQueriesInABlock);
  // Under a causal mask the last queries take longest, so they go first.
  out.line("const i64 number = block % (u32)(", out.index(query[1]), "), sample = block % (u32)(",
           out.index(heads), ") / (u32)(", out.index(query[1]), "), part = ", out.index(parts - 1),
           " - block / (u32)(", out.index(heads), ");");
  out.line("const Head<", mask_type, "> head{", join(std::span(operands).first(3)), ", ",
           rows(&result, {result.shape, result.strides.value(), heads * 0}), ", ", operands[3],
           ", (i32)(", out.index(query[2]), "), (i32)(", out.index(key[2]), "), (f32)",
           kernel::literal({arguments[4].expr->value}, DType::kF64), "};");
  out.line("Attention<", result.dtype == DType::kF16 ? "kF16" : "kBf16", ", ", query[3], ", ",
           has_mask ? 1 : 0, ", ", arguments[5].expr, ", ", mask_type, ">{head}.run(part * ",
           ir::attention::kQueriesInABlock, ");");
  return finish_call(out, "attention", kThreads, heads * parts);
}

Source selection(const ir::Node& call, SourceWriter& out) {
  const Layout& rows = call.call->arguments[0].layout.value();
  const ir::Node& chosen = result_of(call);
  const int threads = static_cast<int>(power_of_two(rows.sizes[1]->hint / 4, 32, 1024));
  const std::string keys = out.add_pointer(call.operands[0], false);
  out.line("const i64 length = ", out.index(rows.sizes[1]),
           ", count = ", out.index(chosen.shape[1]), ';');
  require(out, call, "count <= length", "k is larger than the dimension");
  out.line("select_row<", threads, ", ", call.call->arguments[1].expr, ">(", keys, " + (",
           out.index(rows.offset), ") + block * length, length, ", out.add_pointer(&chosen, true),
           " + block * count, count);");
  return finish_call(out, "selection", threads, rows.sizes[0]);
}

}  // namespace

Source write_call(const ir::Node& call) {
  SourceWriter out({.context = &context_of(&call)});
  out.line("wait_for_earlier_kernels();");
  return (call.call->name == ir::kSelect ? selection : attention)(call, out);
}

}  // namespace kiln::cuda
