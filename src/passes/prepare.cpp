#include "passes/passes.h"

namespace kiln::passes {

void prepare(ir::Graph& graph) {
  simplify(graph);
  remove_dead_code(graph);
  merge_scattered_sums(graph);
  remove_dead_code(graph);
  elide_copies(graph);
  remove_dead_code(graph);
  prepare_scatters(graph);
  delay_waits(graph);
}

}  // namespace kiln::passes
