// The loops are in prelude/selection.c. An item is a row.
#include "targets/cpu/selection.h"

#include "targets/cpu/generate.h"

namespace kiln::cpu {

loop::Source generate_selection(const ir::Node& call, const TargetTraits& target) {
  const loop::Kernel empty{.context = &context_of(&call)};
  loop::SourceWriter out(empty);
  loop::Source& source = out.source();
  const Layout& rows = call.call->arguments[0].layout.value();
  const ir::Node& chosen = *call.graph->nodes()[call.id + 1];
  source.buffers = {loop::storage_of(call.operands[0]), &chosen};
  source.written = {false, true};
  source.checks = {{cat(call.origin.op, ": k is larger than the dimension")}};
  out.line("const i64 length = ", out.index(rows.sizes[1]),
           ", count = ", out.index(chosen.shape[1]), ';');
  out.line("if (count > length) return 1;");
  out.line("for (i64 row = begin; row < end; ++row) kiln_select_", call.operands[0]->dtype,
           "(p0 + (", out.index(rows.offset), ") + row * length, length, p1 + row * count, count, ",
           call.call->arguments[1].expr, ");");
  source.kind = "selection";
  source.work = rows.sizes[0];
  source.cost = rows.sizes[0] * (rows.sizes[1] * 20 + chosen.shape[1] * 1000);
  source.needs_products = true;
  return finish(out, target.vector_bytes / 4);
}

}  // namespace kiln::cpu
