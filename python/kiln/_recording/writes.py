"""What a call does to Python state, and doing that again."""

import collections
import operator
import sys
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from kiln._guards import changes
from kiln._guards.changes import ABSENT, CONTENTS, StateChange
from kiln._guards.variation import LOG_TYPES, Opened
from kiln._symbolic import numbers
from kiln._symbolic.logs import Log

# It takes the object to change, a key and a value.
_Write = Callable[[Any, Any, Any], object]


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    """None of the user's code runs, since what that did is among the writes."""
    object.__getattribute__(owner, "__dict__")[name] = value


def _delete_attribute(owner: Any, name: str, _: None) -> None:
    del object.__getattribute__(owner, "__dict__")[name]


def _set_item(holder: Any, key: Any, value: Any) -> None:
    changes.set_item(holder, key, value)()


def _delete_item(holder: Any, key: Any, _: None) -> None:
    changes.set_item(holder, key, ABSENT)()


def _add_to_attribute(owner: Any, name: str, step: int) -> None:
    """Other threads may have counted since the guards read it."""
    object.__getattribute__(owner, "__dict__")[name] += step


def _add_to_item(holder: dict[Any, Any], key: Any, step: int) -> None:
    dict.__setitem__(holder, key, dict.__getitem__(holder, key) + step)


def _fill(holder: Any, _: None, items: Sequence[Any]) -> None:
    if isinstance(holder, set):
        holder.intersection_update(items)
        holder.update(items)
    else:
        holder.clear()
        holder.extend(items)


def _extend(log: Any, _: None, items: Sequence[Any]) -> None:
    log.extend(items)


def _is_order_only(change: StateChange) -> bool:
    return change.key is CONTENTS and type(change.container) is collections.OrderedDict


def _is_of_members(change: StateChange) -> bool:
    return change.key is CONTENTS and type(change.container) in (set, collections.deque)


def _keeps_order(change: StateChange, all_changes: Sequence[StateChange]) -> bool:
    """Whether setting and deleting items gives an ordered dict the order that it has now."""
    own = [x for x in all_changes if x.container is change.container and x.key is not CONTENTS]
    kept = [key for key in change.old if key in change.container]
    return [*kept, *(x.key for x in own if x.old is ABSENT)] == list(change.container)


class Changed:
    """All that one call has changed, with what it has added to `logs`."""

    def __init__(self, found: Sequence[StateChange], logs: Sequence[Log]) -> None:
        self._orders = [x for x in found if _is_order_only(x)]
        self.all = [x for x in found if not (_is_order_only(x) and _keeps_order(x, found))]
        self.logs = [log for log in logs if log.added]

    def __bool__(self) -> bool:
        return bool(self.all or self.logs)

    def obstacle(self) -> StateChange | None:
        """One that can be neither repeated nor undone."""
        return next(
            (
                change
                for change in self.all
                if not (change.is_of_an_item or _is_of_members(change))
                # What an import has done is beyond the guards.
                or change.container is sys.modules
            ),
            None,
        )

    def grown(self) -> list[Any]:
        """The lists and deques that had items, and have only got more."""
        return [
            x.container
            for x in self.all
            if type(x.container) in LOG_TYPES
            and x.old
            and (
                x.key is CONTENTS
                or (len(x.old) < len(x.container) and all(map(operator.is_, x.old, x.container)))
            )
        ]

    def undo(self) -> None:
        for change in self.all:
            if change.is_of_an_item:
                # A module that lost its place would be imported, and so run, a second time.
                is_import = change.old is ABSENT and isinstance(change.present(), types.ModuleType)
                if change.present() is not change.old and not is_import:
                    change.setter(change.old)()
            elif _is_of_members(change):
                _fill(change.container, None, change.old)

    def commit_logs(self) -> None:
        for log in self.logs:
            log.original.extend(log.added)
        self.logs = []

    def describe_old(self, opened: Opened) -> None:
        for change in [*self.all, *self._orders]:
            container, key, old = change[1:4]
            if key is CONTENTS:
                opened.old_contents[id(container)] = old
            elif isinstance(container, dict):
                _put_back(
                    opened.old_items.setdefault(id(container), dict.copy(container)), key, old
                )
                opened.written.append((container, key))
            elif isinstance(container, list):
                opened.old_items[id(container)] = old
                opened.written += [(container, k) for k in range(len(old))]
            else:
                opened.old_items[id(container)] = [] if old is ABSENT else [old]


def _put_back(items: dict[Any, Any], key: Any, old: Any) -> None:
    if old is ABSENT:
        items.pop(key, None)
    else:
        items[key] = old


class Writes:
    """`operands` are what the writes take, three for each. A replay builds those with its result.

    `stand_ins` are as StandIns.places.
    """

    def __init__(
        self, changed: Changed, known: Container[int], stand_ins: Mapping[tuple[int, Any], Any]
    ) -> None:
        self.operands: list[Any] = []
        self.adds_to_logs = bool(changed.logs)
        # With a module's globals, which are the same in every call.
        self._writes: list[tuple[_Write, dict[str, Any] | None]] = []
        for change in changed.all:
            self._add_change(change, known, stand_ins.get((id(change.container), change.key)))
        for log in changed.logs:
            self._add(_extend, log.original, None, tuple(log.added))

    def __bool__(self) -> bool:
        return bool(self._writes)

    def _add(
        self, write: _Write, holder: Any, key: Any, value: Any, is_fixed: bool = False
    ) -> None:
        self._writes.append((write, holder if is_fixed else None))
        self.operands += [None if is_fixed else holder, key, value]

    def _add_change(self, change: StateChange, known: Container[int], place: Any) -> None:
        container, key, owner = change.container, change.key, change.owner
        if key is CONTENTS:
            return self._add(_fill, container, None, tuple(container))
        value = change.present()
        key, is_gone = None if key is ABSENT else key, value is ABSENT
        write: Callable[[Any, Any, Any], None]
        if owner is None or isinstance(owner, type):
            holder = container if owner is None else owner
            write = _delete_item if is_gone else _set_item
        else:
            holder, write = owner, _delete_attribute if is_gone else _set_attribute
        if place and (step := numbers.constant_difference(value, place[-1])) is not None:
            write, value = _add_to_attribute if write is _set_attribute else _add_to_item, step
        return self._add(write, holder, key, None if is_gone else value, id(holder) not in known)

    def apply(self, operands: Sequence[Any]) -> None:
        given = iter(operands)
        for (write, fixed), holder, key, value in zip(
            self._writes, given, given, given, strict=False
        ):
            write(holder if fixed is None else fixed, key, value)
