"""Spells arithmetic on complex64 in ops on its real and imaginary parts, which can be fused.

Each formula gives what `view_as_real` would give of the op's result.
"""

from collections.abc import Callable
from typing import Any

import torch

from kiln._recording import ops

_aten = torch.ops.aten


def _pairs(z: torch.Tensor) -> torch.Tensor:
    if not z.is_conj():
        return torch.view_as_real(z)
    real, imaginary = _parts(z.conj())
    return torch.stack([real, -imaginary], -1)


def _parts(value: Any) -> tuple[Any, Any]:
    """Eager gives a real operand an imaginary zero too, which shows beside an infinity."""
    if not isinstance(value, torch.Tensor):
        return (value.real, value.imag) if type(value) is complex else (value, 0.0)
    if not value.is_complex():
        return value, 0.0
    pairs = _pairs(value)
    return pairs.select(-1, 0), pairs.select(-1, 1)


def _joined(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    return torch.stack(torch.broadcast_tensors(real, imaginary), -1)


def _product(left: Any, right: Any) -> torch.Tensor:
    (a, b), (c, d) = _parts(left), _parts(right)
    return _joined(a * c - b * d, a * d + b * c)


def _sum(z: torch.Tensor, dims: list[int] | None, keeps: bool, _dtype: None) -> torch.Tensor:
    return _pairs(z).sum([dim % z.dim() for dim in dims or range(z.dim())], keeps)


def _are_complex(*values: Any) -> bool:
    return all(isinstance(x, torch.Tensor) and x.is_complex() for x in values)


_Formula = Callable[..., torch.Tensor]
# Each has a test of whether it serves the arguments.
_FORMULAS: dict[Any, tuple[Callable[..., Any], _Formula]] = {
    _aten.mul.Tensor: (lambda a, b: _are_complex(a) or _are_complex(b), _product),
    _aten.add.Tensor: (
        lambda a, b, alpha: _are_complex(a, b) and alpha == 1,
        lambda a, b, _: _pairs(a) + _pairs(b),
    ),
    _aten.clone.default: (lambda z, _: _are_complex(z), lambda z, _: _pairs(z)),
    _aten.sum.dim_IntList: (lambda z, *rest: _are_complex(z) and z.dim() and not rest[2], _sum),
    _aten.polar.default: (lambda *_: True, lambda r, t: _joined(r * t.cos(), r * t.sin())),
    _aten.complex.default: (lambda *_: True, _joined),
}
OVERLOADS = frozenset(_FORMULAS)


def formula_for(overload: Any, arguments: tuple[Any, ...]) -> _Formula | None:
    serves, formula = _FORMULAS[overload]
    if not serves(*arguments):
        return None
    tensors = ops.tensors_in(arguments)
    is_plain = all(
        x.dtype in (torch.complex64, torch.float32)
        and x.layout is torch.strided
        and x.device == tensors[0].device
        and not (x.is_meta or x.is_neg() or 0 in x.shape)
        for x in tensors
    )
    return formula if is_plain else None
