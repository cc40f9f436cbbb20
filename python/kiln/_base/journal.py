"""What has happened to one compiled function, for the log and for kiln.explain."""

import collections
import itertools
import weakref
from typing import NamedTuple

from kiln import _native
from kiln._base.environment import log
from kiln._base.sites import SiteTable

_MOST_EVENTS = 256
_EVERY_SITE = 2**31 - 1


class Event(NamedTuple):
    what: str  # such as "a call is recorded again"
    reason: str
    line: str


class Journal:
    def __init__(self) -> None:
        self.events: collections.deque[Event] = collections.deque(maxlen=_MOST_EVENTS)
        self.programs: weakref.WeakKeyDictionary[_native.Program, SiteTable] = (
            weakref.WeakKeyDictionary()
        )
        # The first importer and site that kiln.verify leaves to PyTorch, with all after it.
        self.first_unlowered = (_EVERY_SITE, 0)
        self._noted: set[tuple[str, str, str]] = set()
        self._importers = itertools.count()

    def note(self, what: str, reason: str, line: str) -> None:
        self.events.append(Event(what, reason, line))
        log.info("%s, since %s (%s)", what, reason, line)

    def note_once(self, what: str, reason: str, line: str) -> bool:
        """Says whether it is new."""
        is_new = (what, reason, line) not in self._noted
        if is_new:
            self._noted.add((what, reason, line))
            self.note(what, reason, line)
        return is_new

    def next_importer(self) -> tuple[int, int]:
        """Its number, and how many of its sites may be lowered."""
        number, (last, sites) = next(self._importers), self.first_unlowered
        return number, sites if number == last else _EVERY_SITE * (number < last)
