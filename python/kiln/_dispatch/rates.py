"""Lets a schedule change a fused optimizer's learning rate without a new recording.

Such an optimizer gives the same result for a number as for a float64 tensor that holds it. So for
the length of a call its rates are tensors, which are inputs of the program like any other.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# Code that has these names could tell the difference.
NAMES = frozenset(("lr", "param_groups"))


class Rates:
    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.is_in_use = False
        self._are_read = False

    def numbers(self) -> list[dict[str, Any]]:
        """The groups whose rate is still a number."""
        return [
            group
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            if group.get("fused") and isinstance(group.get("lr"), float)
        ]

    def learn(self, objects: Iterable[Any], are_read: bool) -> bool:
        """From what a recording could reach. Says whether the next call will differ for it."""
        self.optimizers.update(x for x in objects if issubclass(type(x), torch.optim.Optimizer))
        self._are_read |= are_read
        was_in_use, has_numbers = self.is_in_use, bool(self.numbers())
        self.is_in_use = not self._are_read and (was_in_use or has_numbers)
        return has_numbers if self.is_in_use else was_in_use

    def advice(self) -> str:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        if any("fused" in g and not (g["fused"] or g.get("capturable")) for g in groups):
            return (
                "; an optimizer with fused=True reads neither its step count nor its rate in Python"
            )
        return ""


@contextlib.contextmanager
def as_tensors(groups: list[dict[str, Any]]) -> Iterator[None]:
    numbers = [group["lr"] for group in groups]
    tensors = [torch.tensor(number, dtype=torch.float64, device="cpu") for number in numbers]
    for group, tensor in zip(groups, tensors, strict=True):
        group["lr"] = tensor
    try:
        yield
    finally:
        for group, number, tensor in zip(groups, numbers, tensors, strict=True):
            if group.get("lr") is tensor:
                group["lr"] = number
