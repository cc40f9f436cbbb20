"""Follows an eager call in float64. Branches, indices and random numbers stay eager's."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from kiln._inspection.rehearsal import is_plain, whole_storage, written_by
from kiln._private import core, eager
from kiln._recording import ops


def _is_float(value: Any) -> bool:
    return is_plain(value) and value.is_floating_point()


def _assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """copy_ refuses an expanded target, though other ops write to one."""
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if size > 1 and stride == 0:
            target, value = target.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    target.copy_(value)


def _moved(value: torch.Tensor, width: float, generator: torch.Generator) -> torch.Tensor:
    noise = torch.rand(value.shape, generator=generator, device="cpu").to(value)
    return value * noise.sub_(0.5).mul_(width).add_(1)


class Referee(eager.Mode):
    """Each storage of floats has a shadow, on which each op runs a second time.

    With `jitters`, each value is moved at random by up to a rounding of eager's type. That shows
    how far rounding can move a result, even where eager's own errors happen to cancel.
    """

    def __init__(self, jitters: bool) -> None:
        self._generator = torch.Generator().manual_seed(0) if jitters else None
        self._shadows: weakref.WeakKeyDictionary[Any, dict[Any, torch.Tensor]] = (
            weakref.WeakKeyDictionary()
        )

    def precise(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.precise(item) for item in value]
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if not _is_float(value):
            return value
        storage = value.untyped_storage()
        readings, key = self._shadows.setdefault(storage, {}), (value.dtype, storage.nbytes())
        if key not in readings:
            readings[key] = self._jittered(
                whole_storage(value).to(torch.float64, copy=True), value.dtype
            )
        return readings[key].as_strided(value.shape, value.stride(), value.storage_offset())

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        with core.without_modes():
            copy: torch.Tensor = self.precise(tensor).clone()
            return copy

    def __torch_dispatch__(self, overload: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = ops.describe(overload) if isinstance(overload, core.OpOverload) else None
        with eager.with_conjugation():
            if op is None or op.kind in (ops.Kind.VIEW, ops.Kind.IGNORED, ops.Kind.LITERAL):
                return overload(*args, **kwargs)
            arguments = op.arguments(args, kwargs)
            precise, targets = self.precise(arguments), written_by(op, arguments)
            results = overload(*args, **kwargs)
            can_repeat = not op.signature.has_effect(args, kwargs) or (
                not (op.is_custom or op.may_draw) and bool(targets)
            )
            if not (
                can_repeat and all(map(_is_float, targets)) and self._repeat(op, precise, results)
            ):
                for target in filter(_is_float, targets):
                    _assign(self.precise(target), target)
        return results

    def _jittered(self, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self._generator is None:
            return value
        return _moved(value, torch.finfo(dtype).eps, self._generator)

    def _keep(self, result: torch.Tensor, value: torch.Tensor) -> None:
        _assign(self.precise(result), self._jittered(value, result.dtype))

    def _repeat(self, op: ops.Op, precise: list[Any], results: Any) -> bool:
        if "cudnn_attention" in op.name:  # It would read float64 as float16, without an error.
            return False
        try:
            better = ops.tensors_in(op.run(precise))
            for result, value in zip(ops.tensors_in(results), better, strict=True):
                if _is_float(result) and result.shape == value.shape:
                    self._keep(result, value)
        except (RuntimeError, ValueError):  # It has no kernel for float64.
            return False
        return True


class Shaker(Referee):
    """Moves each of eager's own values that was rounded, at random, by up to `roundings` of them.

    So it reaches what has no shadow, such as a quantizer's integers. There one rounding can tip a
    value over to the next step, which moves all that follows by far more than a rounding.
    """

    def __init__(self, roundings: Callable[[torch.dtype], float], seed: int) -> None:
        super().__init__(jitters=False)
        self._roundings, self._draws = roundings, torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, overload: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._shadows.clear()
        return super().__torch_dispatch__(overload, _, args, kwargs)

    def _keep(self, result: torch.Tensor, value: torch.Tensor) -> None:
        if (is_rounded := (result != value) & result.isfinite()).any():
            width = self._roundings(result.dtype) * torch.finfo(result.dtype).eps
            _assign(result, _moved(value, width, self._draws).where(is_rounded, result))
