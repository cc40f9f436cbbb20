"""Puts back what has changed since a replayed call began, for as long as it is made again.

Each function gives changes for _native.call_within.
"""

import contextvars
import functools
from typing import Any

import torch

from kiln._autograd.call import Call
from kiln._base import places
from kiln._base.errors import KilnError
from kiln._guards.changes import ABSENT, StateChange, changes_of
from kiln._private import eager
from kiln._private.settings import Change
from kiln._recording import draws
from kiln._recording.writes import Changed


def cannot(call: Call, what: str) -> KilnError:
    call.passes.give_up(f"{what} changes between a call and a new kind of backward pass")
    return KilnError(
        "This backward pass needs other gradients than those before it, so Kiln must run the "
        f"compiled function again, but {what} has changed since. Later calls run eagerly. To avoid "
        "this, run each kind of backward once before changing it."
    )


def changed_inputs(call: Call) -> list[int]:
    """Gives those that something other than the call itself has written to."""
    pairs, written = zip(call.versions, call.picked, strict=False), call.compiled.plan.written
    return [
        k for k, (was, x) in enumerate(pairs) if was != eager.version_of(x) and k not in written
    ]


def _lent_to_this_thread(change: StateChange) -> Change:
    """A GPU's backward runs on another thread than the call did."""
    holder = change.container
    if isinstance(holder, contextvars.ContextVar):
        tokens: list[contextvars.Token[Any]] = []
        return lambda: tokens.append(holder.set(*change.old)), lambda: holder.reset(tokens[0])

    def fill(items: Any) -> None:
        vars(holder).clear()
        vars(holder).update(items)

    return functools.partial(fill, change.old), functools.partial(fill, dict(vars(holder)))


def state_put_back(call: Call) -> list[Change]:
    changes: dict[tuple[int, Any], Change] = {}
    for snapshot in call.snapshots:
        for change in () if snapshot.is_untouched() else Changed(changes_of(snapshot), []).all:
            if change.is_of_an_item:
                both = change.setter(change.old), change.setter(change.present())
                changes[id(change.container), change.key] = both
            elif change.is_of_a_thread and all(own is not ABSENT for own in change.old):
                changes[id(change.container), None] = _lent_to_this_thread(change)
            elif not isinstance(change.container, torch.Tensor):
                raise cannot(call, places.spell(change.path))
    return list(changes.values())


def writes_taken_back(call: Call) -> list[Change]:
    """Within `state_put_back`, it undoes what the call writes to Python state once more."""

    def take_back() -> None:
        for put_back, _ in state_put_back(call):
            put_back()

    return [(tuple, take_back)] if call.passes.interface.writes else []


def tensors_put_back(call: Call, changed: list[int]) -> list[Change]:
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


def generators_put_back(call: Call) -> list[Change]:
    if call.generators is None:
        return []
    return [(call.generators.restore, draws.Snapshot(call.passes.interface.generators).restore)]
