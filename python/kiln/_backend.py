"""The back end of torch.compile."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln import _checkpointing, _native, _options, _private, _stats
from kiln._fx import GraphCompiler
from kiln._importer import Boundary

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
    forward, backward = _private.min_cut(joint, inputs, **settings)
    _checkpointing.unwrap_draws(forward)
    _checkpointing.unwrap_draws(backward)
    results, visible = _results(forward), settings["num_fwd_outputs"]
    for node in set(results[visible:]).difference(results[:visible]):
        if isinstance(node, Node):
            node.meta[_SAVED] = True
    return forward, backward


class Backend:
    def __init__(self, native: _native.Compiler = _stats.compiler) -> None:
        self.__name__ = "kiln"
        self._native = native

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        compile_graph = GraphCompiler(_options.parse(mode, options or {}), self._native)
        # Only the backward reads what is saved for it, so those tensors can stay channels-last.
        orders: dict[str, list[int]] = {}
        stable: set[str] = set()

        def forward(graph: GraphModule, _: Any) -> Callable[..., Any]:
            placeholders, results = graph.graph.find_nodes(op="placeholder"), _results(graph)
            stable.update(
                placeholders[k].name for k in _private.stable_inputs() if k < len(placeholders)
            )
            saved = [
                k
                for k, node in enumerate(results)
                if isinstance(node, Node) and _SAVED in node.meta
            ]
            compiled = compile_graph(graph, Boundary(stable=stable, any_layout=saved))
            for k in saved:
                if results[k].op != "placeholder":
                    orders[results[k].name] = compiled.program.result_order(k)
                if _is_view_of(results[k], stable):
                    stable.add(results[k].name)
            return _private.boxed(compiled)

        def backward(graph: GraphModule, _: Any) -> Callable[..., Any]:
            compiled = compile_graph(graph, Boundary(orders, stable))
            return _private.boxed(_private.untraced(compiled.__call__))

        return _private.through_aot_autograd(module, inputs, forward, backward, _partition)


backend = Backend()
