"""Shows on a terminal that a long compilation is under way."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_SILENT_SECONDS, _TICK_SECONDS = 2.0, 0.5
_ERASE_LINE = "\r\x1b[K"


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # missing, or closed
        return False


@contextlib.contextmanager
def shown(what: str) -> Iterator[None]:
    if not _is_terminal():
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def tick() -> None:
        if done.wait(_SILENT_SECONDS):
            return
        while not done.is_set():
            seconds = time.monotonic() - start
            print(f"{_ERASE_LINE}{what}: {seconds:.0f} s", end="", file=sys.stderr, flush=True)
            done.wait(_TICK_SECONDS)
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
