"""Takes random numbers from a GPU's generator in one step, which no other thread can divide."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from kiln import _native

# In the releases that lack philox_state, it follows the virtual table and the reference counts.
_MUTEX_OFFSET = 16


@functools.cache
def _philox_engine_inputs() -> int:
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
    function = library["_ZN2at17CUDAGeneratorImpl20philox_engine_inputsEm"]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def reserve(generator: Any, count: int) -> tuple[int, int]:
    """The seed and the offset, which then advances by `count`."""
    if hasattr(generator, "philox_state"):
        seed, offset, _ = generator.philox_state(count)
        return seed.item() % 2**64, offset.item()
    address = generator._cdata
    return _native.reserve_draws(_philox_engine_inputs(), address, address + _MUTEX_OFFSET, count)
