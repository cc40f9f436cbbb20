"""Lets a schedule change a fused optimizer's learning rate without a new recording.

Such an optimizer gives the same result for a number as for a float64 tensor that holds it. So for
the length of a call its rates are tensors, which are inputs of the program like any other.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from kiln import _native
from kiln._private import eager
from kiln._recording.recording import Recording

# Code that has these names could tell the difference.
_NAMES = frozenset(("lr", "param_groups"))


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

    def learn_from(self, recording: Recording) -> bool:
        """Says whether the next call will differ for what this one could reach."""
        state, reader = recording.state, recording.watcher.reader
        if reader and "param_groups" in state.reads.names:
            objects = state.survey.objects
            self.optimizers.update(x for x in objects if issubclass(type(x), torch.optim.Optimizer))
            self._are_read |= not _NAMES.isdisjoint(reader.names_outside_optimizers)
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


def call_with_tensors(
    groups: list[dict[str, Any]], function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    numbers = [group["lr"] for group in groups]
    with torch.inference_mode(False):
        tensors = [torch.tensor(number, dtype=torch.float64, device="cpu") for number in numbers]

    def call() -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            # The call that shows that some code sets the rate has found a tensor there.
            for k, (group, tensor) in enumerate(zip(groups, tensors, strict=True)):
                if group["lr"] is not tensor or eager.version_of(tensor):
                    rate = group["lr"]
                    olds[k]["lr"] = float(rate) if isinstance(rate, torch.Tensor) else rate

    olds = [{"lr": number} for number in numbers]
    changes = [
        (functools.partial(group.update, lr=tensor), functools.partial(group.update, old))
        for group, tensor, old in zip(groups, tensors, olds, strict=True)
    ]
    return _native.call_within(changes, call, (), {})
