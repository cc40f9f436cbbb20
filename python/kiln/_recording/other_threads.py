"""Tells whether any other Python thread has run since some moment."""

import contextlib
import threading
import time


def _times() -> dict[int, int]:
    """The processor time of each other thread, by its id in the kernel."""
    times = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and (number := thread.native_id):
            # Linux numbers a thread's clock so. pthread_getcpuclockid crashes on an ended one.
            with contextlib.suppress(OSError):
                times[number] = time.clock_gettime_ns(~number << 3 | 6)
    return times


class OtherThreads:
    def __init__(self) -> None:
        self._before = _times()

    def have_run(self) -> bool:
        return _times() != self._before
