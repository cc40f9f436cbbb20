"""Runs the higher-order ops whose subgraphs Kiln compiles too."""

from collections.abc import Callable, Sequence
from typing import Any

Subprogram = Callable[[list[Any]], list[Any]]


def _cond(
    condition: Any, if_true: Subprogram, if_false: Subprogram, operands: Sequence[Any]
) -> list[Any]:
    return (if_true if condition else if_false)([*operands])


def _while_loop(
    condition: Subprogram, body: Subprogram, carried: Sequence[Any], fixed: Sequence[Any]
) -> list[Any]:
    if not condition([*carried, *fixed])[0]:
        return [value.clone() if hasattr(value, "clone") else value for value in carried]
    values = body([*carried, *fixed])
    while condition([*values, *fixed])[0]:
        values = body([*values, *fixed])
    return values


def _invoke_subgraph(subgraph: Subprogram, _identifier: Any, *operands: Any) -> list[Any]:
    return subgraph([*operands])


RUNNERS: dict[str, Callable[..., list[Any]]] = {
    "higher_order.cond": _cond,
    "higher_order.while_loop": _while_loop,
    "higher_order.invoke_subgraph": _invoke_subgraph,
}
