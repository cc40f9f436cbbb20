// The types of the tensors that cross between a graph and PyTorch, and the nodes that stand there.
#pragma once

#include "ir/build.h"

namespace kiln::aten {

// What eager says about a tensor. A Python number, or any other object, has the opaque dtype.
struct TensorType {
  DType dtype = DType::kOpaque;
  Device device;
  Layout layout;
  Expr number;  // the size that a Python number binds
};

// Null where a call returns None.
using ResultTypes = std::vector<std::optional<TensorType>>;

// Makes an input or a result, for the caller to complete and add.
ir::Node external(ir::Prim prim, const TensorType& type, int number);

// Adds a call whose tensor arguments have the ids of nodes as their numbers, or a return if the
// call has no name. Gives its results.
std::vector<ir::Value> add_call_node(ir::Graph& graph, Call call, const ResultTypes& results);

// Casts the value to the type's dtype, and adds or drops dimensions of size one.
ir::Term conform(ir::Term value, const TensorType& type);

}  // namespace kiln::aten
