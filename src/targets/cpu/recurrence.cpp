// The loops are in prelude/recurrence.c. An item is a few sequences, since steps must take turns.
#include "targets/cpu/recurrence.h"

#include "targets/cpu/generate.h"

namespace kiln::cpu {

loop::Source generate_recurrence(const ir::Node& call, const TargetTraits& target) {
  constexpr int64_t kSequencesInAnItem = 4;
  loop::SourceWriter out(loop::Kernel{.context = &context_of(&call)});
  loop::Source& source = out.source();
  const std::vector<Argument>& arguments = call.call->arguments;
  const Shape& gates = arguments[0].layout.value().sizes;
  const Expr width = arguments[1].layout.value().sizes[1];
  out.line("kiln_recurrence job = {", arguments[5].expr, ", ", arguments[6].expr, ", ",
           out.index(gates[0]), ", ", out.index(gates[1]), ", ", out.index(width), ", ",
           out.index(gates[2]), "};");
  constexpr std::array kOperands{"gates", "weight", "bias", "hidden", "cell"};
  for (size_t k = 0; k < kOperands.size(); ++k)
    out.line("job.", kOperands[k], " = ",
             out.add_pointer(call.operands[arguments[k].number], false), " + (",
             out.index(arguments[k].layout.value().offset), ");");
  for (const ir::Node* result : results_of(call))
    out.line(result->number == 0 ? "job.states = " : "job.last_cell = ",
             out.add_pointer(result, true), ';');
  out.line("kiln_recur(&job, begin * ", kSequencesInAnItem, ", KILN_MIN(end * ", kSequencesInAnItem,
           ", job.sequences), workspace);");
  source.kind = "recurrence";
  source.work = sym::ceil_div(gates[1], kSequencesInAnItem);
  source.cost = gates[0] * gates[1] * gates[2] * (width + 40);
  source.needs_products = true;
  return finish(out, target.vector_bytes / 4);
}

}  // namespace kiln::cpu
