"""Makes visible the numbers that `torch.tensor([a, b])` reads from the tensors in its list.

It bypasses dispatch modes to do so. While any call is being recorded, Tensor's conversions to
Python numbers are therefore wrapped, to read the value once more where a recorder can see it.
"""

from collections.abc import Callable
from typing import Any

import torch

from kiln import _native
from kiln._guards.rules import CONVERSIONS
from kiln._private import eager


def _visible(convert: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    def read(tensor: torch.Tensor) -> Any:
        if eager.mode_count() and eager.are_modes_bypassed():
            with eager.with_modes():
                return convert(tensor)
        return convert(tensor)

    return read


_patch = _native.Patch(
    torch.Tensor, {name: _visible(getattr(torch.Tensor, name)) for name in CONVERSIONS}
)
# For _native.call_within.
MADE_VISIBLE = _patch.apply, _patch.undo
