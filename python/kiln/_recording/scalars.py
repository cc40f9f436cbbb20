"""Makes visible the numbers that `torch.tensor([a, b])` reads from the tensors in its list.

It bypasses dispatch modes to do so. While any call is being recorded, Tensor's conversions to
Python numbers are therefore wrapped, to read the value once more where a recorder can see it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kiln._private import eager

PATCHED = ("__bool__", "__complex__", "__float__", "__index__", "__int__")


def _visible(convert: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    def read(tensor: torch.Tensor) -> Any:
        if eager.mode_count() and eager.are_modes_bypassed():
            with eager.with_modes():
                return convert(tensor)
        return convert(tensor)

    return read


class _Patch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._originals: dict[str, Any] = {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            if not self._users:
                self._originals = {name: vars(torch.Tensor).get(name) for name in PATCHED}
                for name in PATCHED:
                    setattr(torch.Tensor, name, _visible(getattr(torch.Tensor, name)))
            self._users += change
            for name, original in self._originals.items() if not self._users else ():
                if original is None:
                    delattr(torch.Tensor, name)
                else:
                    setattr(torch.Tensor, name, original)


made_visible = _Patch()
