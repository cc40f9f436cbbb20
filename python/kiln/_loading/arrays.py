"""Inputs as NumPy's arrays, whichever library they come from."""

import sys
from typing import Any, NamedTuple

import numpy as np

from kiln._base.errors import KilnError

Array = np.ndarray[Any, Any]
# DLPack's code for each of NumPy's kinds.
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_KINDS = {code: kind for kind, code in _CODES.items()}


def numpy_dtype(element: tuple[int, int]) -> np.dtype[Any] | None:
    code, bits = element
    return np.dtype(f"{_KINDS[code]}{bits // 8}") if code in _KINDS else None


class Port(NamedTuple):
    name: str
    description: str
    element: tuple[int, int]  # DLPack's code and bits
    cuda_index: int
    example_sizes: list[int]

    @property
    def numpy_dtype(self) -> np.dtype[Any] | None:
        return numpy_dtype(self.element)

    def check_integers(self, least: int, most: int) -> None:
        """Before they are converted to the port's type."""
        limits = np.iinfo(self.numpy_dtype or int)
        if least < limits.min or most > limits.max:
            raise KilnError(
                f'input "{self.name}" must be {self.description}, but holds '
                f"{least if least < limits.min else most}, which does not fit"
            )

    @property
    def holds_integers(self) -> bool:
        return self.element[0] in (_CODES["i"], _CODES["u"])


def is_pytorchs(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_array(name: str, value: Any) -> Array:
    """In a form that kernels can read and write. It is a copy only where the value is not."""
    try:
        if is_pytorchs(value):
            value = value.detach().resolve_conj().resolve_neg()
        array = value if isinstance(value, np.ndarray) else np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise KilnError(f'"{name}" is no tensor that NumPy can take: {error}') from None
    if array.dtype.kind not in _CODES:
        raise KilnError(f'"{name}" must hold numbers, but has the dtype {array.dtype}')
    needs: Any = "AWC" if min(array.strides, default=0) < 0 else "AW"
    ready: Array = np.require(array, array.dtype.newbyteorder("="), list(needs))
    return ready


def as_input(port: Port, value: Any) -> Array:
    array = as_array(port.name, value)
    if port.holds_integers and array.dtype.kind in "iu" and array.dtype != port.numpy_dtype:
        port.check_integers(int(array.min(initial=0)), int(array.max(initial=0)))
        return array.astype(port.numpy_dtype)
    return array


def describe(array: Array) -> tuple[tuple[int, int], int, tuple[int, ...]]:
    return (_CODES[array.dtype.kind], 8 * array.itemsize), -1, array.shape
