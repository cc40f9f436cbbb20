"""Serves a backward pass that no program was compiled for, by running the call again in eager.

For its length, whatever has changed since the first run began is put back, and custom ops are
answered from the first run's log. What it writes to Python state is then undone.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch

from kiln import _native
from kiln._autograd.call import Call, is_state_as_before
from kiln._base import places, stats
from kiln._base.errors import Abandoned, KilnError
from kiln._guards.changes import changes_of
from kiln._private import autograd, core, eager
from kiln._private.settings import Change
from kiln._recording import draws, effects, tensors
from kiln._recording.backward import Pattern
from kiln._recording.recording import Recording
from kiln._recording.region import bits_of
from kiln._recording.writes import Changed
from kiln._replay.plan import Transcript


def _cannot(call: Call, what: str) -> KilnError:
    call.passes.give_up(f"{what} changes between a call and a new kind of backward pass")
    return KilnError(
        "This backward pass needs other gradients than those before it, so Kiln must run the "
        f"compiled function again, but {what} has changed since. Later calls run eagerly. To avoid "
        "this, run each kind of backward once before changing it."
    )


def _state_put_back(call: Call) -> list[Change]:
    changes: dict[tuple[int, Any], Change] = {}
    for snapshot in call.snapshots:
        for change in Changed(changes_of(snapshot), []).all:
            if change.is_of_an_item:
                both = change.setter(change.old), change.setter(change.present())
                changes[id(change.container), change.key] = both
            elif not isinstance(change.container, torch.Tensor):
                raise _cannot(call, places.spell(change.path))
    return list(changes.values())


def _tensors_put_back(call: Call, changed: list[int]) -> list[Change]:
    """The call writes to its inputs again, so those must be restored afterwards too."""
    changes: list[Change] = []
    for k in {*call.compiled.plan.written, *call.old_values.keys() & changed}:
        tensor = call.picked[k].data
        restore = functools.partial(tensor.copy_, tensor.clone())
        old = call.old_values.get(k)
        changes.append((tuple if old is None else functools.partial(tensor.copy_, old), restore))
    for k in call.passes.interface.differentiable_inputs:
        if not call.picked[k].requires_grad:
            flag = call.picked[k].requires_grad_
            changes.append((flag, functools.partial(flag, False)))
    return changes


def _record(call: Call) -> Recording:
    subject, settings = call.passes.subject, call.passes.interface.settings
    generators = draws.Snapshot(call.passes.interface.generators)
    try:
        if call.generators:
            call.generators.restore()
        with settings.modes_restored():
            arguments = _native.Arguments(subject.types, call.args, call.kwargs)
            while True:
                recording = Recording(
                    subject, arguments, call.args, call.kwargs, call.passes.guards
                )
                try:
                    recording.run(effects.Repeater(call.log) if call.log else None, is_trial=True)
                    return recording
                except Abandoned as abandoned:
                    assert recording.symbolic is not None
                    recording.symbolic.retreat(str(abandoned))
                    arguments = _native.Arguments(subject.types, call.args, call.kwargs)
    finally:
        generators.restore()


def _check_saved(call: Call, recording: Recording, pattern: Pattern, changed: list[int]) -> None:
    """That the pass needs nothing which has changed, or which comes from what has."""
    analysis = recording.analysis
    given, wanted = bits_of(pattern.given), analysis.region.topology.target_bits(pattern.wanted)
    saved = [
        x
        for above, below, own in analysis.region.saved
        if above & given and (wanted < 0 or below & wanted)
        for x in own
    ]
    storages = {core.storage_address(x) for x in saved if tensors.is_recordable(x)}
    if any(core.storage_address(call.picked[k]) in storages for k in changed):
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            "operation, since the compiled function used it"
        )
    lost = {id(call.picked[k]) for k in changed if k not in call.old_values}
    if lost and any(id(analysis.inputs[k]) in lost for k in analysis.inputs_behind(saved)):
        raise _cannot(call, "a parameter or a buffer")


def _run(
    call: Call, pattern: Pattern, tangents: Mapping[int, torch.Tensor], changed: list[int]
) -> dict[int, torch.Tensor]:
    passes, interface = call.passes, call.passes.interface
    earlier_state = [*_state_put_back(call), *interface.settings.changes_back()]
    recording = _native.call_within(earlier_state, _record, (call,), {})
    inputs = [call.picked[k] for k in interface.differentiable_inputs]
    if recording.backward is None or len(recording.analysis.results) != len(
        interface.topology.levels
    ):
        raise _cannot(call, "an input or a setting")
    own = {id(x): k for k, x in enumerate(recording.analysis.region.inputs)}
    if not all(id(x) in own for x in inputs):
        raise _cannot(call, "an input or a setting")
    # More tensors may require grad by now.
    targets = {k: own[id(x)] for k, x in enumerate(inputs)} | {~k: ~k for k in pattern.cut}
    wanted = range(len(inputs)) if pattern.wanted is None else pattern.wanted
    if len(own) == len(inputs) and Transcript(recording.tape).has_forward_of(passes.forward):
        passes.learn_from(recording, functools.partial(is_state_as_before, call.snapshots))
    else:
        pattern = pattern._replace(wanted=frozenset(targets[k] for k in wanted))
    if changed:
        _check_saved(call, recording, pattern, changed)
    ends = [inputs[k] if k >= 0 else recording.analysis.results[~k] for k in wanted]
    if not ends:
        return {}
    run = functools.partial(
        torch.autograd.grad,
        [recording.analysis.results[k] for k in tangents],
        ends,
        list(tangents.values()),
        retain_graph=True,
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    with autograd.without_hooks(inputs):
        gradients = recording.backward.divert(pattern, run)
    return {k: gradients[targets[k]] for k in wanted if targets[k] in gradients}


def gradients_of(
    call: Call, pattern: Pattern, tangents: Mapping[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    """By target."""
    stats.count("eager_runs")
    now = map(eager.version_of, call.picked[: len(call.versions)])
    differs = map(operator.ne, call.versions, now)
    written = call.compiled.plan.written
    changed = [k for k, is_changed in enumerate(differs) if is_changed and k not in written]
    given = call, pattern, tangents, changed
    gradients: dict[int, torch.Tensor] = _native.call_within(
        _tensors_put_back(call, changed), _run, given, {}
    )
    return gradients
