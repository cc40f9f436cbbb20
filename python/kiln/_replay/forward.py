"""Runs a plan's forward program in place of a call."""

import math
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._private import eager
from kiln._programs import host
from kiln._recording import draws, effects, tensors
from kiln._recording.interface import Interface
from kiln._replay.plan import Plan

# For the results of custom ops in a call without gradients, which only an error would need again.
_ROOM_WITHOUT_GRADIENTS = 1 << 20
_PLAIN = (int, *host.TENSOR_TYPES)


class Unserved(NamedTuple):
    """A call that a program began and did not finish. Its tensors are as they were before."""

    # The step whose check failed, or None after an error.
    missed_step: int | None = None
    log: effects.Log | None = None


def meets_conditions(
    plan: Plan, interface: Interface, types: _native.Types, picked: list[Any]
) -> bool:
    """Also puts in `picked` the inputs that are some tensor's `.grad`."""
    if any(fact(picked[k]) != expected for fact, k, expected in interface.facts):
        return False
    if owners := [picked[k] for k in interface.grad_owners]:
        grads = [owner.grad if owner.is_leaf else None for owner in owners]
        if tensors.describe_grads(types, owners, grads) != interface.grads:
            return False
        for k in interface.grad_inputs:
            picked[k] = picked[k].grad
    if (interface.depends_on_offsets or plan.reaches_outside) and any(
        x.storage_offset() != offset for x, offset in zip(picked, interface.offsets, strict=False)
    ):
        return False
    return tensors.sharing(picked, interface.groups) == interface.sharing


def arguments_for(
    plan: Plan, interface: Interface, picked: list[Any], numbers: list[int]
) -> list[Any]:
    arguments: list[Any] = numbers + plan.forward.arguments(picked)
    if interface.has_subclasses:
        arguments = [x if type(x) in _PLAIN else eager.as_plain(x) for x in arguments]
    for k, count, distance in plan.spans:
        whole = arguments[k].detach()
        arguments[k] = whole.as_strided((count,), (1,), whole.storage_offset() + distance)
    return arguments


def new_log(interface: Interface) -> effects.Log:
    may_run_again = (
        interface.differentiable_outputs or interface.is_symbolic or interface.checks_after_effect
    )
    return effects.Log(math.inf if may_run_again else _ROOM_WITHOUT_GRADIENTS)


def run(
    plan: Plan,
    interface: Interface,
    arguments: list[Any],
    picked: list[Any],
    generators: draws.Snapshot | None,
    log: effects.Log | None,
    raises: bool,
) -> list[Any] | Unserved:
    """The outputs, followed by the saved values.

    An error is left for eager to raise, since the function may be ready to catch it. With `raises`,
    it is raised here unless that would leave an argument other than eager does.
    """
    backups = plan.back_up(arguments) if plan.written else ()
    try:
        if log is None:
            outputs = plan.forward.run(arguments)
        else:
            outputs = _native.call_within([log.in_use()], plan.forward.run, (arguments,), {})
    except Exception:
        if not plan.written and (raises or (log and not log.is_whole)):
            raise
        outputs = None
    if type(outputs) is not list:
        for tensor, old in backups:
            tensor.copy_(old)
        if generators:
            generators.restore()
        return Unserved(outputs, log)
    if interface.new_versions:
        eager.increment_versions([picked[k] for k in interface.new_versions])
    results = interface.results
    for k, base in enumerate(map(eager.base_of, outputs[: results.output_count])):
        if base is not None or k in results.twins:
            outputs[k] = outputs[k].detach()
    for k in results.of_other_mode:
        outputs[k] = _in_other_mode(outputs[k])
    for k, (wrapping, count) in results.wrappings.items():
        outputs[k] = wrapping.build(iter(outputs[k : k + count]))
    return outputs


def _in_other_mode(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as an inference tensor, or else as an ordinary one."""
    with torch.inference_mode(not tensor.is_inference()):
        made = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return made.set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
