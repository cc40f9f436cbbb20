"""Records an op that writes to its operands, as the functional ops that give the new values."""

from typing import Any

import torch

from kiln._base.errors import Refusal
from kiln._private import core
from kiln._programs import host
from kiln._recording import ops
from kiln._recording.ops import Op
from kiln._recording.tape import Tape

_aten = torch.ops.aten


def record_mutation(tape: Tape, op: Op, arguments: tuple[Any, ...], is_draw: bool) -> Any:
    targets = op.targets(arguments)
    if any(target.is_meta for target in targets):
        return op.run(arguments)
    tape.back_up(targets)
    tape.masks.forget(targets)
    _note_tracked_write(tape, arguments, targets)
    sized = [(x, tape.plain_shape(x)) for x in targets if tape.plain_shape(x).numel()]
    results = _write(tape, op, arguments, targets, is_draw)
    if any(tape.plain_shape(target) != shape for target, shape in sized):
        tape.refuse(Refusal(f"{op.signature.name} resizes a tensor"))
    return results


def _note_tracked_write(tape: Tape, arguments: Any, targets: list[torch.Tensor]) -> None:
    """Only the end of the call shows whether an input's history has changed."""
    if tape.refused_node or not torch.is_grad_enabled():
        return
    if any(x.requires_grad for x in ops.tensors_in(arguments)) and any(
        tape.tell(tape.recorder.input_under, target) is not None for target in targets
    ):
        tape.refused_node = tape.locator.running_node()


def _write(
    tape: Tape, op: Op, arguments: tuple[Any, ...], targets: list[torch.Tensor], is_draw: bool
) -> Any:
    tape.tell(tape.recorder.are_views, arguments, ())
    # A package has no Python to make the copies that an op without a twin would write to.
    twin, operands = op.any_twin if tape.is_for_package else op.twin, ops.tensors_in(arguments)
    if twin and op.written == [0] and _is_computed_in_its_own_type(op, targets, operands):
        results = tape.run(op, arguments)
        tape.add(twin, arguments, None, is_draw, targets)
        return results
    values = _run_twin(tape, op, twin, arguments, targets, is_draw) if twin else None
    empties = [target for target in targets if not tape.plain_shape(target).numel()]
    results = tape.run(op, arguments)
    for target in empties:
        if target.numel():
            tape.add_empty(target)
    if values is not None:
        for target, value in zip(targets, values, strict=True):
            tape.add_as(_aten.copy.default, (target, value), None, [target])
        return results
    storages = (
        [core.storage_address(x) for x in operands] if op.is_custom and not tape.refusal else []
    )
    if storages and any(storages.count(core.storage_address(x)) > 1 for x in targets):
        tape.refuse(Refusal(f"{op.signature.name} writes to memory that it is given twice"))
    tape.add(op, arguments, op.own_results(results), is_draw, targets)
    return results


def _is_computed_in_its_own_type(
    op: Op, targets: list[torch.Tensor], operands: list[torch.Tensor]
) -> bool:
    dtypes = {tensor.dtype for tensor in (targets if op.name == "copy_" else operands)}
    return len(dtypes) == 1 and dtypes.pop() in host.DTYPES


def _run_twin(
    tape: Tape, op: Op, twin: Op, arguments: Any, targets: list[torch.Tensor], is_draw: bool
) -> list[torch.Tensor] | None:
    """Runs and records the functional op, which shows the type that its results have."""
    own = tuple(value for value, p in zip(arguments, op.parameters, strict=True) if not p.is_out)
    try:
        results = tape.run(twin, own)
    except (RuntimeError, IndexError):  # the op itself will say what is wrong
        return None
    values = ops.tensors_in(results)
    # To a reduction, the type of `out` is also the type to compute in.
    may_cast = twin.signature.is_pointwise or op.written == [0]
    if len(values) != len(targets) or not (
        may_cast or all(a.dtype == b.dtype for a, b in zip(values, targets, strict=True))
    ):
        return None
    tape.add(twin, own, results, is_draw)
    return values
