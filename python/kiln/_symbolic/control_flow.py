"""Branches and loops for packages. Each block runs once, between marks: see src/aten/blocks.h.

They call the user's code, so a recording follows the calls that are made from here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._base.errors import Refusal
from kiln._private import core
from kiln._symbolic import numbers

Block = Callable[..., Any]
_SCHEMAS = {
    "begin_if": "(Tensor condition) -> ()",
    "begin_while": "(Tensor[] values) -> Tensor[]",
    "next_block": "(Tensor[] values) -> ()",
    "end_blocks": "(Tensor[] values) -> Tensor[]",
}
MARKS = frozenset(f"kiln.{name}.default" for name in _SCHEMAS)


def _copies(values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in values]


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("kiln", "FRAGMENT")
    for name, schema in _SCHEMAS.items():
        library.define(name + schema)
        kernel = _copies if schema.endswith("[]") else lambda _: None
        library.impl(name, kernel, "CompositeExplicitAutograd")
    return library


def _as_condition(value: Any) -> torch.Tensor:
    if isinstance(value, numbers.OpenComparison):
        value = value.as_tensor()
    tensor = value if isinstance(value, torch.Tensor) else torch.full((), bool(value))
    return tensor.reshape(()).ne(0)


def _as_tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    """Integers cross a block's edge as tensors."""
    if not all(isinstance(x, torch.Tensor | int) for x in values):
        raise Refusal("a branch or a loop gives something other than tensors and integers")
    return _copies([x if isinstance(x, torch.Tensor) else torch.full((), x) for x in values])


def _like(tensors: Sequence[torch.Tensor], values: Sequence[Any]) -> list[Any]:
    pairs = zip(tensors, values, strict=True)
    return [own if isinstance(value, torch.Tensor) else own.item() for own, value in pairs]


def _check_alike(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor], what: str) -> None:
    kinds = [[(x.dtype, x.device, x.dim()) for x in own] for own in (first, second)]
    pairs = zip(first, second, strict=False)
    sizes = (pair for x, y in pairs for pair in zip(x.shape, y.shape, strict=True))
    if kinds[0] != kinds[1] or not all(numbers.is_required(a == b) for a, b in sizes):
        raise Refusal(f"{what} differ in their sizes or types")


def _flatten(result: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A branch may give None in some places."""
    leaves, structure = core.flatten(result)

    def rebuild(values: Sequence[Any]) -> Any:
        rest = iter(values)
        return core.unflatten([x if x is None else next(rest) for x in leaves], structure)

    return [x for x in leaves if x is not None], rebuild


def branch(condition: Any, if_true: Block, if_false: Block, operands: Sequence[Any] = ()) -> Any:
    """A condition on sizes alone picks one branch, and the other is left to another variant."""
    if not isinstance(condition, torch.Tensor | numbers.OpenComparison):
        return (if_true if condition else if_false)(*operands)
    torch.ops.kiln.begin_if(_as_condition(condition))
    first = _as_tensors(_flatten(if_true(*operands))[0])
    torch.ops.kiln.next_block(first)
    values, rebuild = _flatten(if_false(*operands))
    second = _as_tensors(values)
    _check_alike(first, second, "the results of two branches")
    return rebuild(_like(torch.ops.kiln.end_blocks(second), values))


def loop(goes_on: Block, body: Block, carried: Sequence[Any], fixed: Sequence[Any] = ()) -> Any:
    values, rebuild = _flatten(tuple(carried))
    before = torch.ops.kiln.begin_while(_as_tensors(values))
    torch.ops.kiln.next_block([_as_condition(goes_on(*rebuild(_like(before, values)), *fixed))])
    results, rebuild_results = _flatten(body(*rebuild(_like(before, values)), *fixed))
    after = _as_tensors(results)
    _check_alike(before, after, "the values before and after a turn of a loop")
    return rebuild_results(_like(torch.ops.kiln.end_blocks(after), values))


def plain_branch(condition: Any, if_true: Block, if_false: Block, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def plain_loop(goes_on: Block, body: Block, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    while goes_on(*carried, *fixed):
        carried = body(*carried, *fixed)
    return tuple(carried)


def shadows(is_recording: Callable[[], bool]) -> dict[int, Any]:
    """By the id of the original, which other threads still get."""
    _library()  # Within the recorded call, defining the ops would count as the model's doing.
    cond, while_loop = torch.cond, torch.while_loop

    def own_cond(pred: Any, true_fn: Block, false_fn: Block, operands: Any = ()) -> Any:
        return (branch if is_recording() else cond)(pred, true_fn, false_fn, operands)

    def own_while_loop(cond_fn: Block, body_fn: Block, carried_inputs: Any) -> Any:
        return (loop if is_recording() else while_loop)(cond_fn, body_fn, carried_inputs)

    return {id(cond): own_cond, id(while_loop): own_while_loop}
