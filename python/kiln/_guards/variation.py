"""What has varied between the calls of one function, and so gets a stand-in."""

import collections
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._private import core, eager, symbolic

LOG_TYPES = (list, collections.deque)
_LARGEST_INTEGER = 2**31 - 1


class Found(NamedTuple):
    """A number, a tensor or a log, in one of its places. See src/python/guards/variation.h."""

    value: Any
    slot: int
    # The holders and keys that lead to it. All holders but the first are tuples.
    chain: list[tuple[Any, Any]]
    # A bit for each token that has varied: the number, or each size and its stride in turn.
    varying: int
    first: list[int]


@dataclass
class Opened:
    """What the guards of a recording leave open, and how the call found what it has changed."""

    history: _native.History
    args: list[Any]
    kwargs: dict[str, Any]
    # Each number's slot and each tensor's id, with its tokens.
    loose: list[tuple[int, list[int]]] = field(default_factory=list)
    written: list[tuple[Any, Any]] = field(default_factory=list)
    # By the holder's id.
    old_items: dict[int, Any] = field(default_factory=dict)
    old_contents: dict[int, tuple[Any, ...]] = field(default_factory=dict)


class Kind(enum.Flag):
    NONE = 0
    SIZES = enum.auto()
    NUMBERS = enum.auto()
    # Sizes and numbers that ops give.
    DATA = enum.auto()
    ALL = SIZES | NUMBERS | DATA


# Some code cannot take stand-ins of one kind, and may still take the others.
_RETREATS = (Kind.ALL, Kind.NUMBERS | Kind.DATA, Kind.SIZES, Kind.NONE)


def _can_have_shell(value: Any) -> bool:
    return type(value) is torch.Tensor and core.is_plain_tensor(value) and eager.has_storage(value)


class Variation:
    """`dynamic` is as for kiln.compile."""

    def __init__(self, types: _native.Types, dynamic: bool | None) -> None:
        self.history, self._types, self._dynamic = _native.History(), types, dynamic
        self._reads_data = bool(dynamic)
        self._complaints: set[tuple[str, str]] = set()
        self._writes: set[tuple[str, ...]] = set()
        # Whether a recording needs the rewrites even if nothing varies. None until one has.
        self.rewrites: bool | None = None
        # Why stand-ins have failed.
        self.failure = ""
        self._retreats = 0
        self._no_logs: set[int] = set()
        # The ids of the lru_caches that calls give tensors of their own as keys.
        self.caches_in_vain: set[int] = set()

    def afresh(self, types: _native.Types) -> "Variation":
        """Gives one with the same options, for another function."""
        return Variation(types, self._dynamic)

    @property
    def keeps_sizes_fixed(self) -> bool:
        return self._dynamic is False

    @property
    def _allowed(self) -> Kind:
        return _RETREATS[self._retreats] & ~(Kind.SIZES if self._dynamic is False else Kind.NONE)

    @property
    def follows_data(self) -> bool:
        return self._reads_data and Kind.DATA in self._allowed

    @property
    def follows(self) -> tuple[bool, bool]:
        """Whether the numbers that ops give get symbols, and the sizes."""
        allowed = Kind.DATA in self._allowed
        return allowed, allowed and self._dynamic is not False

    def find(
        self, opened: Opened, arguments: _native.Arguments, guards: _native.Guards | None
    ) -> list[Found]:
        """In the arguments, and in the state that the guards of an earlier recording reach."""
        given = self.history.note_arguments(self._types, opened.args, opened.kwargs)
        state: list[Any] = []
        if guards:
            guards.find_varying(self.history, arguments, state)
        found = [
            *(self._with_hints(Found(*own), opened.args) for own in given),
            *map(Found._make, state),
        ]
        varying = {id(own.value): own for own in reversed(found) if own.varying}
        fixed = {id(own.value) for own in found if not own.slot}
        chosen = []
        for own in found:
            value = own.value
            if type(value) in (int, float):
                fits = type(value) is float or abs(value) <= _LARGEST_INTEGER
                chosen += [own] * bool(
                    own.varying and own.slot and fits and Kind.NUMBERS in self._allowed
                )
            elif id(value) in fixed:
                continue
            elif type(value) in LOG_TYPES:
                chosen.append(own)
            elif id(value) in varying and _can_have_shell(value) and Kind.SIZES in self._allowed:
                chosen.append(varying[id(value)]._replace(slot=own.slot, chain=own.chain))
        if chosen:
            chosen += [own for own in found if own.slot and id(own.value) in self.caches_in_vain]
        return chosen

    def _with_hints(self, found: Found, args: list[Any]) -> Found:
        if not found.first:
            return found
        if type(found.value) is not torch.Tensor:
            return found._replace(varying=1) if self._dynamic and len(found.first) == 1 else found
        dynamic, static = symbolic.marked_dims(found.value)
        varying = found.varying
        for dim in range(found.value.dim()):
            varying |= bool(self._dynamic or dim in dynamic) << 2 * dim
            varying &= ~((dim in static) << 2 * dim)
        return found._replace(varying=varying)

    def retreat(self, found: Iterable[Found], reason: str) -> bool:
        """After a call that failed with these stand-ins. Says whether any are now left out."""
        kinds = {type(own.value) for own in found}
        used = Kind.DATA if self.follows_data else Kind.NONE
        used |= Kind.SIZES if torch.Tensor in kinds else Kind.NONE
        used |= Kind.NUMBERS if kinds & {int, float} else Kind.NONE
        while used and used in self._allowed:
            self._retreats += 1
        self.failure, self.rewrites = reason, self.rewrites and bool(used)
        return bool(used)

    def learn(self, grown: Iterable[Any], reads_data: bool, lacks_symbols: bool) -> bool:
        """From a recording. Says whether the next one will have stand-ins that this one needed."""
        logs = [log for log in grown if id(log) not in self._no_logs]
        for log in logs:
            self._types.expect_log(log, True)
        self._reads_data |= reads_data
        return bool(logs) or (lacks_symbols and self.follows_data)

    def allow_rewrites(self) -> bool:
        """Says whether they are yet to be tried."""
        is_new = self.rewrites is None
        self.rewrites = self.rewrites is not False
        return is_new

    def has_seen_writes(self, paths: Iterable[str]) -> bool:
        """Whether an earlier recording has written to just these."""
        count = len(self._writes)
        self._writes.add(tuple(paths))
        return len(self._writes) == count

    def is_new_complaint(self, reason: str, line: str) -> bool:
        is_new = (reason, line) not in self._complaints
        self._complaints.add((reason, line))
        return is_new

    def drop_log(self, log: Any) -> None:
        self._no_logs.add(id(log))
        self._types.expect_log(log, False)


class KnownVariation(Variation):
    """For a caller that knows what varies.

    `symbols` has an entry for each argument: a name for the number, or for each size of the tensor.
    What stays fixed has an empty one.
    """

    def __init__(self, types: _native.Types, symbols: Sequence[Sequence[str]]) -> None:
        super().__init__(types, None)
        self._symbols, self._reads_data = symbols, True

    def symbols_of(self, found: Found, args: list[Any]) -> Sequence[str]:
        is_argument = len(found.chain) == 1 and found.chain[0][0] is args
        return self._symbols[found.chain[0][1]] if is_argument and found.first else ()

    def _with_hints(self, found: Found, args: list[Any]) -> Found:
        varying, first = found.varying, list(found.first)
        for dim, name in enumerate(self.symbols_of(found, args)):
            if name and 2 * dim < len(first):
                # Sizes share a stand-in only if they are alike in this too.
                varying, first[2 * dim] = varying | 1 << 2 * dim, hash(name)
        return found._replace(varying=varying, first=first)
