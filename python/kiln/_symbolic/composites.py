"""Composite ops whose native code would pin sizes, written again to leave them symbolic.

Each gives NotImplemented for a call that is better left to PyTorch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._private import symbolic
from kiln._symbolic import numbers, recurrence

_aten = torch.ops.aten


def _is_symbolic(*tensors: torch.Tensor) -> bool:
    parts = (part for x in tensors for part in (*x.shape, *x.stride(), x.storage_offset()))
    return not numbers.TYPES.isdisjoint(map(type, parts))


def _broadcast(a: Sequence[int], b: Sequence[int]) -> list[int]:
    a, b = [1] * (len(b) - len(a)) + list(a), [1] * (len(a) - len(b)) + list(b)
    return [own if numbers.is_one(other) else other for own, other in zip(a, b, strict=True)]


def _matmul(a: torch.Tensor, b: torch.Tensor) -> Any:
    if min(a.dim(), b.dim()) < 1 or not _is_symbolic(a, b):
        return NotImplemented
    if b.dim() <= 2 and a.dim() <= 2:
        return NotImplemented
    if b.dim() <= 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        product = rows.mm(b) if b.dim() == 2 else rows.mv(b)
        return _aten._unsafe_view(product, [*a.shape[:-1], *b.shape[1:]])
    if a.dim() == 1:
        return _matmul(b.mT, a)
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
    a, b = (
        x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b)
    )
    return _aten._unsafe_view(a.bmm(b), [*batch, a.shape[1], b.shape[2]])


def _upsample(name: str, x: torch.Tensor, size: Any, *options: Any) -> Any:
    """The last option is the factors, which stand in place of a size."""
    *rest, factors = options
    if (size is None) == (factors is None) or len(size or factors) != x.dim() - 2:
        return NotImplemented
    if factors is not None:
        size = [
            own * int(factor) if factor.is_integer() else math.floor(own * factor)
            for own, factor in zip(x.shape[2:], factors, strict=True)
        ]
    return getattr(_aten, name).default(x, size, *rest, *(factors or [None] * len(size)))


def _max_pool1d(x: torch.Tensor, *options: Any) -> Any:
    return _aten.max_pool1d_with_indices(x, *options)[0] if _is_symbolic(x) else NotImplemented


def _one_hot(x: torch.Tensor, num_classes: int = -1) -> Any:
    """On a CPU, PyTorch's own decides by the least and the largest class, as no package may."""
    if not torch.compiler.is_exporting() or num_classes < 0 or x.dtype != torch.int64:
        return NotImplemented
    return x.new_zeros(*x.shape, num_classes).scatter(-1, x.unsqueeze(-1), 1)


def _batch_norm(x: torch.Tensor, *options: Any) -> Any:
    """PyTorch's own leaves cuDNN for large batches, which would split a package's range."""
    if not (torch.compiler.is_exporting() and x.is_cuda and x.numel()):
        return NotImplemented
    return _aten.native_batch_norm(x, *options[:-1])[0]


_UPSAMPLINGS = (
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)
KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm": _batch_norm,
    "matmul": _matmul,
    "max_pool1d": _max_pool1d,
    "one_hot": _one_hot,
    **{f"{name}.vec": functools.partial(_upsample, name) for name in _UPSAMPLINGS},
}


@functools.cache
def overrides() -> symbolic.Overrides:
    return symbolic.Overrides(KERNELS | recurrence.kernels(), symbolic.KEY_FOR_COMPOSITES)
