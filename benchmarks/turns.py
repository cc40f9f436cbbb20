"""A lock on the machine. Many processes may compile at once, but one that times runs alone."""

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LOCK = Path(tempfile.gettempdir()) / "kiln-benchmarks.lock"


@contextlib.contextmanager
def sharing() -> Iterator[int]:
    """Gives the lock's descriptor, for `take_over`."""
    with _LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lock.fileno()


def take_over(lock: int) -> None:
    """Waits for all who share the machine, and keeps them out until the lock is closed."""
    fcntl.flock(lock, fcntl.LOCK_EX)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    with sharing() as lock:
        take_over(lock)
        yield
