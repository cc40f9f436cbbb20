"""Compiles a Dynamo graph through AOTAutograd, which takes every graph but is slow to trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln._fx import checkpointing
from kiln._fx.graphs import compile_graph
from kiln._fx.importer import Boundary
from kiln._private import tracing
from kiln._programs.compiler import ProgramCompiler

_SAVED = "kiln_saved_only"


def _results(module: GraphModule) -> Sequence[Any]:
    results: Sequence[Any] = module.graph.output_node().args[0]  # type: ignore[assignment]
    return results


def _is_view_of(node: Any, inputs: set[str]) -> bool:
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node.op == "placeholder" and node.name in inputs


def _drop_inner_detaches(joint: GraphModule) -> None:
    """The partitioner takes a detach for an op that cannot fuse, and would save its operand."""
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.graph.erase_node(node)


def _partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    _drop_inner_detaches(joint)
    forward, backward = tracing.min_cut(joint, inputs, **settings)
    checkpointing.unwrap_draws(forward)
    checkpointing.unwrap_draws(backward)
    results, visible = _results(forward), settings["num_fwd_outputs"]
    for node in set(results[visible:]).difference(results[:visible]):
        if isinstance(node, Node):
            node.meta[_SAVED] = True
    return forward, backward


def compile_traced(
    compiler: ProgramCompiler, module: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    # Only the backward reads what is saved for it, so those tensors can stay channels-last.
    orders: dict[str, list[int]] = {}
    stable: set[str] = set()
    is_inference = not torch.is_grad_enabled() or not any(
        isinstance(x, torch.Tensor) and x.requires_grad for x in inputs
    )

    def forward(graph: GraphModule, _: Any) -> Callable[..., Any]:
        tracing.decline_donated_buffers()
        placeholders, results = graph.graph.find_nodes(op="placeholder"), _results(graph)
        stable.update(
            placeholders[k].name for k in tracing.stable_inputs() if k < len(placeholders)
        )
        saved = [
            k for k, node in enumerate(results) if isinstance(node, Node) and _SAVED in node.meta
        ]
        boundary = Boundary(stable=stable, any_layout=saved, is_inference=is_inference)
        compiled = compile_graph(compiler, graph, boundary)
        for k in saved:
            if results[k].op != "placeholder":
                orders[results[k].name] = compiled.result_order(k)
            if _is_view_of(results[k], stable):
                stable.add(results[k].name)
        return tracing.boxed(compiled)

    def backward(graph: GraphModule, _: Any) -> Callable[..., Any]:
        compiled = compile_graph(compiler, graph, Boundary(orders, stable))
        return tracing.boxed(tracing.untraced(compiled.__call__))

    return tracing.through_aot_autograd(module, inputs, forward, backward, _partition)
