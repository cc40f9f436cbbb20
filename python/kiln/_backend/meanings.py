"""Gives Dynamo's higher-order ops the meaning that the user's code has in eager.

Run as they are, some would hide their ops from a recording, and checkpointing would draw anew.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import checkpoint

from kiln._private import dynamo
from kiln._symbolic import flex_attention

Subgraph = Callable[..., Any]


def _checkpoint(subgraph: GraphModule, *operands: Any, **settings: Any) -> Any:
    """Dynamo passes all that the function uses, so the two kinds give the same gradients."""
    return checkpoint.checkpoint(
        subgraph,
        *operands,
        use_reentrant=False,
        preserve_rng_state=settings.get("preserve_rng_state", True),
        context_fn=dynamo.checkpoint_contexts(subgraph) or checkpoint.noop_context_fn,
    )


def _call(subgraph: Subgraph, *operands: Any, **_hints: Any) -> Any:
    return subgraph(*operands)


def _invoke_subgraph(subgraph: Subgraph, _identifier: Any, *operands: Any) -> Any:
    return subgraph(*operands)


def _call_with_hints(subgraph: Subgraph, args: Any, kwargs: Any, **_hints: Any) -> Any:
    return subgraph(*args, **kwargs)


def _cond(condition: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _while_loop(
    condition: Subgraph, body: Subgraph, carried: Sequence[Any], fixed: Sequence[Any]
) -> Any:
    values = carried
    while condition(*values, *fixed):
        values = body(*values, *fixed)
    if values is carried:
        return tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in carried)
    return values


# These are recorded with the graph around them. None stands for the op's own eager meaning.
_IN_LINE: dict[str, Callable[..., Any] | None] = {
    "tag_activation_checkpoint": _checkpoint,
    "wrap_activation_checkpoint": _checkpoint,
    "invoke_subgraph": _invoke_subgraph,
    "invoke_quant": _call,
    "hints_wrapper": _call_with_hints,
    "flex_attention": flex_attention.attend,
    **dict.fromkeys(
        (
            "autograd_function_apply",
            "dynamo_bypassing_wrapper",
            "flat_apply",
            "wrap",
            "wrap_with_autocast",
            "wrap_with_set_grad_enabled",
        )
    ),
}
# These decide in Python between subgraphs, each of which is compiled by itself.
_CONTROL_FLOW: dict[str, Callable[..., Any]] = {"cond": _cond, "while_loop": _while_loop}
_ORIGINAL_NAME = "kiln_higher_order_op"


def higher_order_name(node: Node) -> str:
    """It is empty for any other node."""
    name: str = node.meta.get(_ORIGINAL_NAME) or dynamo.higher_order_name(node.target)
    return name


def is_in_line(node: Node) -> bool:
    return higher_order_name(node) in _IN_LINE


def subgraphs_of(node: Node) -> Iterator[tuple[Node, GraphModule]]:
    for operand in node.all_input_nodes:
        if operand.op == "get_attr":
            value = operator.attrgetter(str(operand.target))(node.graph.owning_module)
            if isinstance(value, GraphModule):
                yield operand, value


def with_eager_meanings(
    module: GraphModule, compile_subgraph: Callable[[GraphModule], Subgraph]
) -> GraphModule:
    """Dynamo may use its module again, so that stays as it is."""
    if not any(map(higher_order_name, module.graph.nodes)):
        return module
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = dynamo.new_module(module, graph)
    copy.meta.update(module.meta)
    for node in graph.nodes:
        name = dynamo.higher_order_name(node.target)
        if name not in _IN_LINE and name not in _CONTROL_FLOW:
            continue
        for operand, subgraph in list(subgraphs_of(node)):
            if not str(operand.target).startswith("kiln_"):
                is_apart = name in _CONTROL_FLOW
                own = (
                    compile_subgraph(subgraph)
                    if is_apart
                    else with_eager_meanings(subgraph, compile_subgraph)
                )
                operand.target = f"kiln_{operand.name}"
                setattr(copy, operand.target, own)
        node.target = _CONTROL_FLOW.get(name) or _IN_LINE[name] or node.target
        node.meta[_ORIGINAL_NAME] = name
    copy.recompile()
    return copy
