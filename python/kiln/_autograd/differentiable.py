"""Puts a compiled call into autograd's graph.

A backward pass that no program was compiled for, such as one that is differentiated again, runs
the function once more, eagerly. That is known to change no Python state.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from kiln._base import stats
from kiln._base.errors import KilnError
from kiln._private import eager
from kiln._recording import draws
from kiln._recording.recording import Recording
from kiln._recording.region import Pattern, is_ordinary, wanted_of
from kiln._replay.plan import Plan, Take

if TYPE_CHECKING:
    from kiln._dispatch.variant import Variant


@dataclass
class _Call:
    """All that running it again would take."""

    variant: "Variant"
    plan: Plan
    picked: list[Any]
    generators: draws.Snapshot | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    versions: list[int]
    old_values: dict[int, torch.Tensor]


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        interface = call.variant.interface
        ctx.call, ctx.served = call, frozenset()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*outputs[interface.results.output_count :])
        return tuple([outputs[k].detach() for k in interface.differentiable_outputs])

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        call: _Call | None = ctx.call
        given = frozenset([k for k, tangent in enumerate(tangents) if tangent is not None])
        gradients: list[Any] = [None] * len(ctx.needs_input_grad)
        if not given:
            return tuple(gradients)
        if call is None or given & ctx.served:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "in the first call if you need to."
            )
        wanted = wanted_of(lambda: [node for node, _ in ctx.next_functions])
        pattern = Pattern(given, wanted, eager.is_any_autocast_enabled())
        backward = next((one for one in call.plan.backwards if one.pattern.serves(pattern)), None)
        is_plain = not (ctx.served or torch.is_grad_enabled() or eager.mode_count())
        if backward and is_plain and all(is_ordinary(tangents[k]) for k in given):  # type: ignore[arg-type]
            arguments = backward.runnable.arguments([*tangents, *ctx.saved_tensors])
            ctx.maybe_clear_saved_tensors()
            computed = zip(backward.gradients, backward.runnable.run(arguments), strict=True)
        else:
            # Each result's backward would have to free only what no other result needs.
            if ctx.served:
                call.variant.give_up()
            computed = _run_again(call, tangents, wanted).items()  # type: ignore[assignment]
        for k, gradient in computed:
            gradients[2 + k] = gradient
        for k, position in enumerate(call.variant.interface.differentiable_inputs):
            if gradients[2 + k] is None:
                eager.spare_hooks_none(call.picked[position])
        if not eager.keeps_graph():
            ctx.served |= given
            if len(ctx.served) == len(tangents):
                ctx.call = None
        return tuple(gradients)


_apply = eager.direct_apply(_Compiled)
eager.hide_from_dynamo(_Compiled.backward.__code__)


def _versions(call_inputs: Sequence[torch.Tensor]) -> list[int]:
    return list(map(eager.version_of, call_inputs))


def run(
    variant: "Variant",
    plan: Plan,
    arguments: list[Any],
    picked: list[Any],
    generators: draws.Snapshot | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The outputs, or the Outcome of a call that was not served."""
    interface = variant.interface
    old_values = {k: picked[k].detach().clone() for k in plan.overwritten}
    outputs = variant.run_forward(plan, arguments, picked, generators)
    if type(outputs) is not list:
        return outputs
    versions = _versions(picked[: len(interface.offsets)])
    call = _Call(variant, plan, picked, generators, args, kwargs, versions, old_values)
    # A result may require grad only through a leaf that the call made for itself.
    inputs = [picked[k] for k in interface.differentiable_inputs] or [
        torch.empty(0, requires_grad=True)
    ]
    for k, result in zip(
        interface.differentiable_outputs, _apply(call, outputs, *inputs), strict=True
    ):
        outputs[k] = result
    return outputs


@contextlib.contextmanager
def _as_before(call: _Call) -> Iterator[None]:
    """Puts back, for a while, the generators and the inputs that the call wrote to."""
    generators = draws.Snapshot(call.variant.interface.generators)
    written = [(call.picked[k].data, call.picked[k].data.clone()) for k in call.plan.written]
    try:
        if call.generators:
            call.generators.restore()
        for k, old in call.old_values.items():
            call.picked[k].data.copy_(old)
        yield
    finally:
        generators.restore()
        for tensor, value in written:
            tensor.copy_(value)


def _run_again(
    call: _Call, tangents: Sequence[Any], wanted: frozenset[int] | None
) -> dict[int, torch.Tensor]:
    variant, interface = call.variant, call.variant.interface
    stats.count("eager_runs")
    creates_graph = torch.is_grad_enabled()
    arguments = variant.arguments_of(call.args, call.kwargs)
    versions = enumerate(
        zip(call.versions, _versions(call.picked[: len(call.versions)]), strict=True)
    )
    is_as_before = (
        not interface.assigned
        and all(old == new or k in call.plan.written for k, (old, new) in versions)
        and variant.guards.compare(arguments.roots) is None
    )
    with _as_before(call):
        if is_as_before:
            with interface.settings.restored():
                recording = Recording(variant.subject, arguments, variant.state)
                recording.run(call.args, call.kwargs)
            is_as_before = list(map(id, recording.picked)) == list(map(id, call.picked))
        if not is_as_before or recording.backward is None:
            variant.give_up()
            raise KilnError(
                "This backward pass needs other gradients than those before it, so Kiln must run "
                "the compiled function again, but its inputs or state have changed since. Later "
                "calls run eagerly. To avoid this, run each kind of backward before changing them."
            )
        if Take(recording.tape).has_forward_of(variant.forward):
            variant.learn_from(recording.backward, arguments.roots)
        inputs = [call.picked[k] for k in interface.differentiable_inputs]
        given = [k for k, tangent in enumerate(tangents) if tangent is not None]
        gradients = recording.backward.diverted = {}

        with eager.without_hooks(inputs):
            if chosen := [x for k, x in enumerate(inputs) if wanted is None or k in wanted]:
                torch.autograd.grad(
                    [recording.tapped[k] for k in given],
                    chosen,
                    [tangents[k] for k in given],
                    retain_graph=True,
                    create_graph=creates_graph,
                    allow_unused=True,
                )
        recording.backward.diverted = None
    return gradients
