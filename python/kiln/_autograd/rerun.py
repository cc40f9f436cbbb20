"""Serves a backward pass that no program was compiled for, by running the call again in eager.

For its length, whatever has changed since the first run began is put back, and custom ops are
answered from the first run's log. What it writes to Python state is then undone.
"""

import functools
from collections.abc import Mapping

import torch

from kiln import _native
from kiln._autograd import rewinding
from kiln._autograd.call import Call, is_state_as_before
from kiln._base import stats
from kiln._base.errors import Abandoned
from kiln._private import autograd, core
from kiln._recording import effects, tensors
from kiln._recording.backward import Pattern
from kiln._recording.recording import Recording
from kiln._recording.region import bits_of
from kiln._replay.plan import Transcript


def _record(call: Call) -> Recording:
    subject = call.passes.subject
    while True:
        arguments = _native.Arguments(subject.types, call.args, call.kwargs)
        recording = Recording(subject, arguments, call.args, call.kwargs, call.passes.guards)
        try:
            recording.run(effects.Repeater(call.log) if call.log else None, is_trial=True)
            return recording
        except Abandoned as abandoned:
            assert recording.symbolic is not None
            recording.symbolic.retreat(str(abandoned))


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
        raise rewinding.cannot(call, "a parameter or a buffer")


def _run(
    call: Call, pattern: Pattern, tangents: Mapping[int, torch.Tensor], changed: list[int]
) -> dict[int, torch.Tensor]:
    passes, interface = call.passes, call.passes.interface
    earlier_state = [
        *rewinding.state_put_back(call),
        *interface.settings.changes_back(),
        *rewinding.generators_put_back(call),
        *interface.settings.modes_put_back(),
    ]
    recording = _native.call_within(earlier_state, _record, (call,), {})
    inputs = [call.picked[k] for k in interface.differentiable_inputs]
    if recording.backward is None or len(recording.analysis.results) != len(
        interface.topology.levels
    ):
        raise rewinding.cannot(call, "an input or a setting")
    own = {id(x): k for k, x in enumerate(recording.analysis.region.inputs)}
    if not all(id(x) in own for x in inputs):
        raise rewinding.cannot(call, "an input or a setting")
    # More tensors may require grad by now.
    targets = {k: own[id(x)] for k, x in enumerate(inputs)} | {~k: ~k for k in pattern.cut}
    wanted = range(len(inputs)) if pattern.wanted is None else pattern.wanted
    if len(own) == len(inputs) and Transcript(recording.tape).has_forward_of(passes.forward):
        is_as_before = functools.partial(is_state_as_before, call.snapshots, call.thread)
        passes.learn_from(recording, is_as_before)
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
    divert = recording.backward.divert
    gradients = _native.call_within(autograd.hooks_set_aside(inputs), divert, (pattern, run), {})
    return {k: gradients[targets[k]] for k in wanted if targets[k] in gradients}


def gradients_of(
    call: Call, pattern: Pattern, tangents: Mapping[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    """By target."""
    stats.count("eager_runs")
    changed = rewinding.changed_inputs(call)
    given = call, pattern, tangents, changed
    gradients: dict[int, torch.Tensor] = _native.call_within(
        rewinding.tensors_put_back(call, changed), _run, given, {}
    )
    return gradients
