"""What a replayed call keeps for its backward passes."""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from kiln import _native
from kiln._autograd.passes import Compiled, Passes
from kiln._guards.changes import changes_of
from kiln._recording import draws, effects


@dataclass(slots=True)
class Call:
    """All that running it again would take."""

    passes: Passes
    compiled: Compiled
    picked: list[Any]
    arguments: _native.Arguments | None  # None behind Dynamo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Of the state, and of the arguments if they hold more than tensors.
    snapshots: list[_native.Snapshot]
    generators: draws.Snapshot | None
    log: effects.Log | None
    # By input: its values before the call, if they may not last; and its version after the call.
    old_values: dict[int, torch.Tensor]
    versions: list[int] = field(default_factory=list)
    thread: int = field(default_factory=threading.get_ident)


def is_state_as_before(snapshots: list[_native.Snapshot], thread: int) -> bool:
    """A tensor may since have begun or ceased to require grad.

    A GPU's backward runs on a thread of its own, which sees none of what is local to `thread`.
    """
    is_elsewhere = thread != threading.get_ident()
    return all(
        snapshot.is_untouched()
        or all(
            isinstance(change.container, torch.Tensor) or (is_elsewhere and change.is_of_a_thread)
            for change in changes_of(snapshot)
        )
        for snapshot in snapshots
    )
