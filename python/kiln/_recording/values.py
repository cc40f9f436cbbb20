"""Makes visible the values that native code reads from a tensor without the dispatcher."""

import functools
from types import FrameType
from typing import Any

import torch

from kiln import _native
from kiln._base.errors import Refusal
from kiln._private import eager, natives, symbolic
from kiln._symbolic import numbers

_LONGEST_LIST = 64


def read_visibly(tensor: torch.Tensor) -> None:
    """With ops whose answers a replay checks."""
    elements = tensor.detach().reshape(-1)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        elements.equal(torch.tensor(elements.tolist(), dtype=tensor.dtype, device=tensor.device))
        return
    if tensor.numel() > _LONGEST_LIST:
        raise Refusal(f"it reads {tensor.numel()} values with Tensor.tolist")
    # Equality would confuse the two zeros, and deny a NaN.
    for element in elements:
        numbers.pinned(element.item())


def _item(tensor: torch.Tensor) -> Any:
    if not (eager.mode_count() and eager.are_modes_bypassed()):
        return NotImplemented
    with eager.with_modes():
        return numbers.pinned(tensor.item())


@functools.cache
def visible_items() -> symbolic.Overrides:
    """`torch.tensor([a, b])` bypasses dispatch modes to read the tensors in its list."""
    return symbolic.Overrides({"item": _item}, symbolic.KEY_FOR_SCALARS)


class Interceptor:
    """A function mode that lasts for one native call, and so learns that call's arguments.

    One that stayed would turn off the fast paths of torch.nn, which give other values.
    """

    def __init__(self, observer: _native.Observer, frame: FrameType, name: str) -> None:
        self._observer, self._name, self.is_done = observer, name, False
        push = functools.partial(eager.push_function_mode, self)
        observer.begin_change(frame, push, eager.pop_function_mode)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if self.is_done or getattr(function, "__name__", "").partition(".")[0] != self._name:
            return function(*args, **kwargs)
        self.is_done = True
        self._observer.end_change()
        if self._name in natives.IGNORE_OUT:
            out = kwargs.pop("out", None)
            result = function(*args, **kwargs)
            return result if out is None else out.resize_(result.shape).copy_(result)
        position, names = natives.VALUE_READERS[self._name]
        for value in (*args[position : position + 1], *map(kwargs.get, names)):
            if isinstance(value, torch.Tensor) and value.dtype == torch.int64:
                read_visibly(value)
        return function(*args, **kwargs)
