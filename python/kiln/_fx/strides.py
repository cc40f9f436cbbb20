"""Gives a traced graph the strides that eager would have.

Tracing predicts some ops' strides from a decomposition, which can follow another operand than the
real kernel does. Where that could show, this asks the real kernel, on tiny tensors.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kiln._private import core, tracing

_EDITING_A_COPY = frozenset(
    (
        "flip",
        "index_add",
        "index_copy",
        "index_fill",
        "index_put",
        "index_reduce",
        "masked_fill",
        "masked_scatter",
        "roll",
        "scatter",
        "scatter_add",
        "scatter_reduce",
        "tril",
        "triu",
    )
)


def _order(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions that have neighbours, counted from the end, outermost first."""
    spread = [dim for dim in range(-len(sizes), 0) if sizes[dim] > 1 and strides[dim]]
    return sorted(spread, key=lambda dim: -strides[dim])


def _order_of(tensor: torch.Tensor) -> list[int]:
    return _order(*tracing.example_geometry(tensor))


def _tiny(node: Node) -> Any:
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor):
        return 1 if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value
    sizes, strides = tracing.example_geometry(value)
    sizes, step = [min(size, 2) for size in sizes], 1
    for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim])):
        if strides[dim]:
            strides[dim], step = step, step * max(sizes[dim], 1)
    return torch.ones(2 ** len(sizes), dtype=value.dtype, device="cpu").as_strided(sizes, strides)


def _is_doubtful(node: Node, predicted: list[int]) -> bool:
    op: Any = node.target
    examples = (other.meta.get("val") for other in node.all_input_nodes)
    orders = [_order_of(x) for x in examples if isinstance(x, torch.Tensor) and x.dim() > 1]
    name = op.overloadpacket.__name__
    if name in _EDITING_A_COPY:
        # Only the GPU's roll lays its result out otherwise than the CPU's.
        is_as_on_cpu = name != "roll" or node.meta["val"].device.type == "cpu"
        return is_as_on_cpu and bool(orders) and orders[0] != sorted(orders[0])
    if len(predicted) > 1 and predicted not in orders:
        return True
    return any(order != [dim for dim in predicted if dim in order] for order in orders)


def _is_wrongly_broadcast(op: Any, example: torch.Tensor) -> bool:
    """Writing into a copy of an expanded tensor gives a dense one, whatever tracing says."""
    if not op.overloadpacket.__name__.endswith("_scatter") or not core.is_plain_tensor(example):
        return False
    return any(
        size > 1 and not stride
        for size, stride in zip(*tracing.example_geometry(example), strict=True)
    )


def _dense(like: torch.Tensor, order: list[int]) -> Any:
    where = {"dtype": like.dtype, "device": like.device}
    return tracing.example_result(
        like, torch.ops.aten.empty_permuted.default, (list(like.shape), order), where
    )


def _corrected(node: Node) -> Any:
    example = node.meta.get("val")
    op: Any = node.target
    if not isinstance(op, core.OpOverload) or not isinstance(example, torch.Tensor):
        return None
    if _is_wrongly_broadcast(op, example):
        return _dense(example, list(range(example.dim())))
    combines = core.signature(op).is_pointwise and len(node.all_input_nodes) > 1
    if example.dim() < 2 or not (combines or op.overloadpacket.__name__ in _EDITING_A_COPY):
        return None
    predicted = _order_of(example)
    if not _is_doubtful(node, predicted):
        return None
    try:
        with core.without_modes():
            given, named = torch.fx.map_arg((node.args, node.kwargs), _tiny)
            real = _order_of(op(*given, **named))
    except (RuntimeError, TypeError, IndexError):  # the op does not take such tensors on a CPU
        return None
    if real == predicted or sorted(real) != sorted(predicted):
        return None
    rank = example.dim()
    order = [dim + rank for dim in range(-rank, 0) if dim not in real] + [
        dim + rank for dim in real
    ]
    return _dense(example, order)


def _retrace(node: Node, changed: torch.Tensor, before: dict[Node, Any]) -> None:
    """Brings the example of a node up to date with its operands'."""
    op: Any = node.target
    is_pure = isinstance(op, core.OpOverload) and not core.signature(op).mutates
    if (is_pure or op is operator.getitem) and "unbacked_bindings" not in node.meta:
        try:
            example = tracing.example_result(changed, op, node.args, node.kwargs)
            before[node], node.meta["val"] = node.meta.get("val"), example
        except (RuntimeError, ValueError):
            # A view that only the predicted strides allow. Eager's reshape would have copied.
            source: Any = node.args[0]
            with node.graph.inserting_before(node):
                copy = node.graph.call_function(torch.ops.aten.clone.default, (source,))
            copy.meta["val"] = before[source]
            node.replace_input_with(source, copy)


def correct_strides(module: GraphModule) -> None:
    before: dict[Node, Any] = {}
    changed = None
    for node in list(module.graph.nodes):
        if node.op != "call_function":
            continue
        if changed is not None and any(operand in before for operand in node.all_input_nodes):
            _retrace(node, changed, before)
        if (example := _corrected(node)) is not None:
            before.setdefault(node, node.meta["val"])
            changed = node.meta["val"] = example
