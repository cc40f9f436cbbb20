"""The entries of a functools.lru_cache, which are state like any other.

Only those that a recorded call could have hit are guarded, so other code may add more.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

Cached = type(functools.lru_cache(int))


class Entries:
    """Python shows them only to the collector."""

    __slots__ = ("_cached", "_keys", "has_keys_in_vain", "table")

    def __init__(self, cached: Any) -> None:
        self._cached = cached
        parts = gc.get_referents(cached)
        # The table, the function and a marker come just before these two classes and its own dict.
        self.table: dict[Any, Any] = parts[-6]
        self._keys: list[Any] = []
        # Whether it has entries that no later call can ask for.
        self.has_keys_in_vain = False

    def _by_id(self) -> dict[int, tuple[Any, Any]]:
        """Looking a key up could run the user's code."""
        if self._cached.cache_info().maxsize is None:
            return {id(key): (key, value) for key, value in list(self.table.items())}
        # A bounded one has a key, a value and a class for each of its links.
        links = gc.get_referents(self._cached)[1:-6]
        return {id(key): (key, value) for key, value in zip(links[::3], links[1::3], strict=True)}

    def now(self) -> tuple[Any, ...]:
        entries = self._by_id()
        return tuple([entries.get(id(key)) for key in self._keys])

    def take_new(self, can_be_asked_for: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
        """Those that did not count so far, and do from now on."""
        known = set(map(id, self._keys))
        entries = [entry for number, entry in self._by_id().items() if number not in known]
        new = [(key, value) for key, value in entries if can_be_asked_for(key)]
        self.has_keys_in_vain |= len(new) < len(entries)
        self._keys += [key for key, _ in new]
        return new
