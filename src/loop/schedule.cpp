#include "loop/schedule.h"

namespace kiln::loop {

const ir::Node* Schedule::add_partial_result(ir::Graph& graph, DType dtype, Device device,
                                             Expr elements) {
  const int id = static_cast<int>(graph.size() + partial_results.size());
  return &partial_results.emplace_back(ir::Node{.prim = ir::Prim::kEmpty,
                                                .dtype = dtype,
                                                .device = device,
                                                .shape = {elements},
                                                .strides = contiguous_strides({elements}),
                                                .graph = &graph,
                                                .id = id});
}

}  // namespace kiln::loop
