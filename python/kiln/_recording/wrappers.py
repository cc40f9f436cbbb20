"""Takes apart the tensor subclasses that dispatch themselves, where autograd passes them on.

A program computes only the plain tensors inside such a result or gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kiln._base.errors import Refusal
from kiln._private import core, eager

# The recorder knows the plain tensors inside gradients by numbers from here on.
FIRST_INNER_TARGET = 1 << 24


class Wrapping(NamedTuple):
    """All of such a tensor but the plain tensors inside it."""

    cls: Any
    # By attribute: how a tensor is wrapped in turn, or any other value.
    inner: dict[str, "Wrapping | None"]
    others: dict[str, Any]
    context: Any
    sizes: torch.Size
    strides: tuple[int, ...]

    def build(self, plain: Iterator[torch.Tensor]) -> torch.Tensor:
        parts = {name: own.build(plain) if own else next(plain) for name, own in self.inner.items()}
        made = self.cls.__tensor_unflatten__(
            parts | self.others, self.context, self.sizes, self.strides
        )
        return made  # type: ignore[no-any-return]


def is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor and eager.has_storage(tensor) and core.is_plain_tensor(tensor)
    )


def can_take_apart(tensor: Any) -> bool:
    """An ordinary tensor is its own only part."""
    if not (eager.dispatches_itself(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return is_ordinary(tensor)
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return all(can_take_apart(part) for part in parts if isinstance(part, torch.Tensor))


def take_apart(tensor: Any) -> tuple[Wrapping | None, list[torch.Tensor]]:
    if type(tensor) is torch.Tensor:
        return None, [tensor]
    names, context = tensor.__tensor_flatten__()
    wrapping, plain = Wrapping(type(tensor), {}, {}, context, tensor.shape, tensor.stride()), []
    for name in names:
        if isinstance(part := getattr(tensor, name), torch.Tensor):
            wrapping.inner[name], own = take_apart(part)
            plain += own
        else:
            wrapping.others[name] = part
    return wrapping, plain


def take_apart_for_replay(tensor: torch.Tensor) -> tuple[Wrapping, list[torch.Tensor]]:
    """It refuses one that its class would not put together again with all of its attributes."""
    wrapping, plain = take_apart(tensor) if can_take_apart(tensor) else (None, [])
    if not (wrapping and plain) or vars(wrapping.build(iter(plain))).keys() != vars(tensor).keys():
        raise Refusal(f"a {type(tensor).__name__} passes gradients, and Kiln cannot make it again")
    return wrapping, plain


class WrappedGradient(NamedTuple):
    """One of the gradients that flow to a target."""

    target: int
    wrapping: Wrapping


# What a backward program gives, in order.
Gradients = Sequence[int | WrappedGradient]


def by_target(gradients: Gradients, outputs: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    plain, sums = iter(outputs), dict[int, torch.Tensor]()
    for own in gradients:
        if isinstance(own, int):
            sums[own] = next(plain)
        else:
            part = own.wrapping.build(plain)
            sums[own.target] = sums[own.target] + part if own.target in sums else part
    return sums
