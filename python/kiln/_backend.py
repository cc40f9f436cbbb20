"""The back end of torch.compile."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln import _private
from kiln._fx import CompiledGraph, compile_graph

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# Inductor's options for what Kiln always does, or that change no result.
_ACCEPTED_OPTIONS = (
    "cpp_wrapper",
    "emulate_precision_casts",
    "epilogue_fusion",
    "fallback_random",
    "shape_padding",
)

_SAVED = "kiln_saved_only"


def _check_choice(kind: str, choice: str, known: Sequence[str]) -> None:
    if choice not in known:
        nearest = difflib.get_close_matches(choice, known, n=1)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It knows {', '.join(known)}."
        raise ValueError(f"Kiln has no {kind} {choice!r}. {advice}")


def _results(module: GraphModule) -> Sequence[Any]:
    results: Sequence[Any] = module.graph.output_node().args[0]  # type: ignore[assignment]
    return results


def _drop_inner_detaches(joint: GraphModule) -> None:
    """The partitioner takes a detach for an op that cannot fuse, and would save its operand."""
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.graph.erase_node(node)


def _partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    _drop_inner_detaches(joint)
    forward, backward = _private.min_cut(joint, inputs, **settings)
    results, visible = _results(forward), settings["num_fwd_outputs"]
    for node in set(results[visible:]).difference(results[:visible]):
        if isinstance(node, Node):
            node.meta[_SAVED] = True
    return forward, backward


class Backend:
    def __init__(self, compile_one: Callable[..., CompiledGraph] = compile_graph) -> None:
        self.__name__ = "kiln"
        self._compile = compile_one

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        _check_choice("mode", mode, _MODES)
        for option in options or ():
            _check_choice("option", option, _ACCEPTED_OPTIONS)
        # Only the backward reads what is saved for it, so those tensors can stay channels-last.
        orders: dict[str, list[int]] = {}

        def forward(graph: GraphModule, _: Any) -> Callable[..., Any]:
            results = _results(graph)
            saved = [
                k
                for k, node in enumerate(results)
                if isinstance(node, Node) and _SAVED in node.meta
            ]
            compiled = self._compile(graph, any_layout=saved)
            orders.update(
                (results[k].name, compiled.program.result_order(k))
                for k in saved
                if results[k].op != "placeholder"
            )
            return _private.boxed(compiled)

        def backward(graph: GraphModule, _: Any) -> Callable[..., Any]:
            return _private.boxed(_private.untraced(self._compile(graph, orders=orders).__call__))

        return _private.through_aot_autograd(module, inputs, forward, backward, _partition)


backend = Backend()
