"""Takes the place of the builtins that would pin a stand-in, or tell it from a number.

They may call the user's code, so a recording follows the calls that are made from here.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from kiln._private import symbolic
from kiln._symbolic import numbers
from kiln._symbolic.logs import Log

# The module's own name may be shadowed.
_math_pow = math.pow


def _len(value: Any, /) -> Any:
    return value.shape[0] if type(value) is torch.Tensor and value.dim() else len(value)


class _LikeType(type):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **kwargs)
        made = type(*args, **kwargs)
        return args[0].__class__ if made in (numbers.Int, numbers.Float, Log) else made

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is _Type else super().__instancecheck__(value)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, type) if cls is _Type else super().__subclasscheck__(other)

    def __eq__(cls, other: object) -> bool:
        return cls is other or (cls is _Type and other is type)

    __hash__ = type.__hash__


class _Type(type, metaclass=_LikeType):
    pass


def _of_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    def follow(value: Any, /, *rest: Any) -> Any:
        if type(value) in numbers.TYPES and not rest:
            return numbers.apply(function, value)
        return function(value, *rest)

    return follow


def _pow(base: Any, exponent: Any, /) -> Any:
    plain = [x.node.hint if type(x) in numbers.TYPES else x for x in (base, exponent)]
    result = _math_pow(*plain)
    return (base * 1.0) ** exponent if {type(x) for x in plain} <= {int, float} else result


def _extreme(function: Callable[..., Any], follow: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def choose(*args: Any, **kwargs: Any) -> Any:
        is_varying = not numbers.TYPES.isdisjoint(map(type, args))
        if is_varying and len(args) == 2 and not kwargs and args[0].__class__ is args[1].__class__:
            return follow(*args)
        return function(*args, **kwargs)

    return choose


def _from_number(function: Callable[..., Any]) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        is_list = len(args) == 1 and type(args[0]) in (list, tuple) and len(args[0]) == 1
        number: Any = args[0][0] if is_list else args[0] if len(args) == 1 else None
        if type(number) not in numbers.TYPES or not kwargs.keys() <= {"dtype", "device"}:
            return function(*args, **kwargs)
        default = torch.int64 if isinstance(number, int) else torch.get_default_dtype()
        dtype, device = kwargs.get("dtype") or default, kwargs.get("device")
        return torch.full([1] * is_list, number, dtype=dtype, device=device)

    return make


def _with_rate_as_tensor(step: Callable[..., Any]) -> Callable[..., Any]:
    """A fused optimizer gives the same result for a rate as for a float64 tensor that holds it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if type(kwargs.get("lr")) in numbers.TYPES:
            kwargs["lr"] = torch.full((), kwargs["lr"], dtype=torch.float64, device="cpu")
        return step(*args, **kwargs)

    return run


_FUNCTIONS = (math.sqrt, math.exp, math.log, math.sin, math.cos, math.tanh, math.fabs)
# By the id of the original.
SHADOWS: dict[int, Any] = {
    id(len): _len,
    id(type): _Type,
    id(math.pow): _pow,
    id(max): _extreme(max, numbers.larger),
    id(min): _extreme(min, numbers.smaller),
    **{id(function): _from_number(function) for function in (torch.tensor, torch.as_tensor)},
    **{id(step): _with_rate_as_tensor(step) for step in symbolic.FUSED_STEPS},
    **{id(function): _of_floats(function) for function in _FUNCTIONS},
}
