"""Serves a backward pass that no program was compiled for, by running the call again in eager.

The call is known to change no Python state. For its length, whatever the caller has changed since
the first run is put back, and custom ops are answered from the first run's log.
"""

import collections
import functools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kiln import _native
from kiln._autograd.call import Call, is_state_as_before
from kiln._base import places, stats
from kiln._base.errors import KilnError
from kiln._guards import rules
from kiln._guards.state import ABSENT
from kiln._private import autograd, core, eager
from kiln._private.settings import Change
from kiln._recording import draws, effects, tensors
from kiln._recording.backward import Pattern
from kiln._recording.recording import Recording
from kiln._recording.region import bits_of
from kiln._replay.plan import Transcript


def _cannot(call: Call, what: str) -> KilnError:
    call.passes.give_up(f"{what} changes between a call and a new kind of backward pass")
    return KilnError(
        "This backward pass needs other gradients than those before it, so Kiln must run the "
        f"compiled function again, but {what} has changed since. Later calls run eagerly. To avoid "
        "this, run each kind of backward once before changing it."
    )


def _writer(owner: Any, key: Any, value: Any) -> Callable[[], object]:
    """A native callable that gives a class, a cell, a list or a dict this value."""
    native: Any
    if isinstance(owner, type):
        native, kind = type, "attr"
    elif isinstance(owner, types.CellType):
        native, kind, key = object, "attr", "cell_contents"
    elif isinstance(owner, list):
        native, kind, key = list, "item", slice(None)
    else:
        native = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict
        kind = "item"
    if value is ABSENT:
        return functools.partial(getattr(native, f"__del{kind}__"), owner, key)
    return functools.partial(getattr(native, f"__set{kind}__"), owner, key, value)


def _present_value(container: Any, key: Any) -> Any:
    if isinstance(container, types.CellType):
        return getattr(container, "cell_contents", ABSENT)
    return list.copy(container) if isinstance(container, list) else dict.get(container, key, ABSENT)


def _state_put_back(call: Call) -> list[Change]:
    changes: dict[tuple[int, Any], Change] = {}
    for snapshot in call.snapshots:
        classes = [x for x in snapshot.objects if isinstance(x, type)]
        owners = {id(_native.attributes_of(x)): x for x in classes if rules.is_written_in_python(x)}
        for path, container, key, old in snapshot.changes(ABSENT):
            if container is None:
                raise _cannot(call, places.spell(path))
            if not isinstance(container, torch.Tensor):
                write = functools.partial(_writer, owners.get(id(container), container), key)
                changes[id(container), key] = write(old), write(_present_value(container, key))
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
            recording = Recording(subject, arguments, call.args, call.kwargs)
            recording.run(effects.Repeater(call.log) if call.log else None)
        return recording
    finally:
        generators.restore()


def _check_saved(call: Call, recording: Recording, pattern: Pattern, changed: list[int]) -> None:
    """That the pass needs nothing which has changed, or which comes from what has."""
    given, wanted = bits_of(pattern.given), recording.region.topology.target_bits(pattern.wanted)
    saved = [
        x
        for above, below, own in recording.region.saved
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
    if lost and any(id(recording.inputs[k]) in lost for k in recording.inputs_behind(saved)):
        raise _cannot(call, "a parameter or a buffer")


def _run(
    call: Call, pattern: Pattern, tangents: Mapping[int, torch.Tensor], changed: list[int]
) -> dict[int, torch.Tensor]:
    passes, interface = call.passes, call.passes.interface
    earlier_state = [*_state_put_back(call), *interface.settings.changes_back()]
    recording = _native.call_within(earlier_state, _record, (call,), {})
    inputs = [call.picked[k] for k in interface.differentiable_inputs]
    if recording.backward is None or len(recording.results) != len(interface.topology.levels):
        raise _cannot(call, "an input or a setting")
    own = {id(x): k for k, x in enumerate(recording.region.inputs)}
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
    ends = [inputs[k] if k >= 0 else recording.results[~k] for k in wanted]
    if not ends:
        return {}
    run = functools.partial(
        torch.autograd.grad,
        [recording.results[k] for k in tangents],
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
