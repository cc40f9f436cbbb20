"""A list or a deque that a call may only add to, so that its items need no guard.

Its `extend` may run the user's code, so a recording follows the calls that are made from here.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from kiln._base.errors import Abandoned

_SPECIAL = (
    "__add__ __bool__ __contains__ __delitem__ __eq__ __getitem__ __iter__ __len__ __mul__ __ne__ "
    "__reduce_ex__ __repr__ __reversed__ __setitem__"
)


class Log:
    """It keeps what is added until the call has ended."""

    __slots__ = ("_thread", "added", "is_misused", "original")

    def __init__(self, original: Any) -> None:
        self.original, self.is_misused = original, False
        self.added: list[Any] = []
        self._thread = threading.get_ident()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def _is_recording(self) -> bool:
        return self._thread == threading.get_ident()

    def close(self) -> None:
        """Whoever still has it reaches the original."""
        self._thread = 0

    def append(self, item: Any, /) -> None:
        (self.added if self._is_recording() else self.original).append(item)

    def extend(self, items: Iterable[Any], /) -> None:
        (self.added if self._is_recording() else self.original).extend(items)

    def __iadd__(self, items: Iterable[Any], /) -> "Log":
        self.extend(items)
        return self

    def __getattr__(self, name: str) -> Any:
        # A probe for what the original lacks too reads none of its items.
        if self._is_recording() and (name in vars(Log) or hasattr(self.original, name)):
            self.is_misused = True
            raise Abandoned(f"it uses a log's {name}")
        return (
            self.original.__len__().__bool__ if name == "__bool__" else getattr(self.original, name)
        )


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.__getattr__(name)(*args)


for _name in _SPECIAL.split():
    setattr(Log, _name, _forwarding(_name))
