"""A difference between Python state as a walk found it and as it is now."""

import collections
import contextvars
import functools
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from kiln._base import places

ABSENT: Any = object()
# The key of a change to what a set, a deque or an object with slots holds.
CONTENTS: Any = ...


def set_item(holder: Any, key: Any, value: Any) -> Callable[[], object]:
    """A native callable that gives a class, a cell, a list or a dict this value."""
    native: Any
    if isinstance(holder, type):
        native, kind = type, "attr"
    elif isinstance(holder, types.CellType):
        native, kind, key = object, "attr", "cell_contents"
    elif isinstance(holder, list):
        native, kind, key = list, "item", slice(None)
    else:
        native = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        kind = "item"
    if value is ABSENT:
        return functools.partial(getattr(native, f"__del{kind}__"), holder, key)
    return functools.partial(getattr(native, f"__set{kind}__"), holder, key, value)


class StateChange(NamedTuple):
    """See Change in src/python/guards/stamps.h."""

    path: places.Path
    container: Any
    key: Any
    old: Any
    owner: Any

    @property
    def is_of_an_item(self) -> bool:
        """Whether `setter` can undo it."""
        return self.key is not CONTENTS and isinstance(self.container, dict | list | types.CellType)

    @property
    def is_of_a_thread(self) -> bool:
        """Whether each thread sees contents of its own."""
        return self.key is CONTENTS and isinstance(
            self.container, threading.local | contextvars.ContextVar
        )

    def present(self) -> Any:
        container = self.container
        if isinstance(container, types.CellType):
            try:
                return container.cell_contents
            except ValueError:
                return ABSENT
        is_list = isinstance(container, list)
        return list.copy(container) if is_list else dict.get(container, self.key, ABSENT)

    def setter(self, value: Any) -> Callable[[], object]:
        holder = self.owner if isinstance(self.owner, type) else self.container
        return set_item(holder, self.key, value)


def changes_of(walk: Any) -> list[StateChange]:
    """Since a survey or a snapshot was made. Each place is listed once."""
    found: dict[tuple[int, int], StateChange] = {}
    for change in map(StateChange._make, walk.changes(ABSENT)):
        key = change.key if type(change.key) in (str, int) else (id(change.key),)
        earlier = found.setdefault((id(change.container), key), change)  # type: ignore[arg-type]
        if earlier.owner is None and change.owner is not None:
            found[id(change.container), key] = change  # type: ignore[index]
    return list(found.values())
