"""Has captures and waits for a whole GPU take turns, since CUDA fails both where they meet."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from kiln._private import core

# A wait may last until the thread that wants to capture has launched more, as for a collective.
_PATIENCE_SECONDS = 0.01

_changed = threading.Condition()
_waiting: set[int] = set()
_capturing: set[int] = set()


@contextlib.contextmanager
def _between_captures() -> Iterator[None]:
    thread = threading.get_ident()
    try:
        with _changed:
            _changed.wait_for(lambda: _capturing <= {thread})
            _waiting.add(thread)
        yield
    finally:
        with _changed:
            _waiting.discard(thread)
            _changed.notify_all()


@functools.cache
def intercept() -> None:
    """From now on, PyTorch's waits take their turn."""
    core.decorate_device_waits(_between_captures())


@contextlib.contextmanager
def held_off() -> Iterator[bool]:
    """Keeps new waits from starting. Gives whether those under way have ended in time."""
    thread = threading.get_ident()
    try:
        with _changed:
            _capturing.add(thread)
            is_clear = _changed.wait_for(lambda: not _waiting, _PATIENCE_SECONDS)
        yield is_clear
    finally:
        with _changed:
            _capturing.discard(thread)
            _changed.notify_all()
