"""Lets an op that Kiln spells out save what the real one saves.

Otherwise the caller could change such a tensor before the backward, and the program would have to
copy it.
"""

from typing import Any

import torch
from torch import Tensor

from kiln._private import autograd


class _Copy(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, _saves_result: bool) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
        x, saves_result = inputs
        ctx.save_for_backward(output if saves_result else x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(ctx.saved_tensors[0]).copy_(gradients[0]), None


# A pass that ran any Python but Kiln's would need guards.
autograd.call_backward_directly(_Copy)


def saved_copy(x: Tensor, saves_result: bool = False) -> Tensor:
    """Saves `x` or the copy, and lays the gradient out like that."""
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    copy: Tensor = _Copy.apply(x, saves_result) if is_tracked else x
    return copy


def runs_users_python(node: Any) -> bool:
    return autograd.is_written_in_python(node) and autograd.function_of(node) is not _Copy
