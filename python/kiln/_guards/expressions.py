"""Finds out what a running frame passes to a call, which no event of the interpreter tells."""

import functools
import inspect
import types
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._guards.bytecode import Kind

UNKNOWN: Any = object()


class Expression(NamedTuple):
    """A global, a variable or a constant, followed by names of attributes and keys of items."""

    kind: Kind
    root: Any
    steps: tuple["str | Expression", ...] = ()


# None stands for anything else.
Operands = tuple[Expression | None, ...]


@functools.lru_cache(maxsize=4096)
def calls_of(code: types.CodeType, name: str) -> dict[int, Operands]:
    """The arguments of each call of the global with this name, by the call's offset."""
    return _native.find_calls(code, name, Expression)


def _attribute(owner: Any, name: str) -> Any:
    cls = type(owner)
    if not isinstance(cls.__getattribute__, types.WrapperDescriptorType):
        return UNKNOWN
    if name == "__class__":
        return cls
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN and getattr(cls, "__getattr__", None) is torch.nn.Module.__getattr__:
        tables = (vars(owner).get(table, {}) for table in ("_parameters", "_buffers", "_modules"))
        return next((table[name] for table in tables if name in table), UNKNOWN)
    if isinstance(found, types.MemberDescriptorType | types.GetSetDescriptorType):
        return getattr(owner, name, UNKNOWN)
    is_computed = (
        hasattr(type(found), "__get__") and getattr(owner, "__dict__", {}).get(name) is None
    )
    return UNKNOWN if is_computed else found


def _item(owner: Any, key: Any) -> Any:
    if type(owner) in (list, tuple, dict) and type(key) in (int, str):
        try:
            return owner[key]
        except (LookupError, TypeError):
            pass
    return UNKNOWN


def evaluate(expression: Expression | None, frame: types.FrameType) -> Any:
    """Its value in the frame, or UNKNOWN. None of the user's code runs for it."""
    if expression is None:
        return UNKNOWN
    kind, value, steps = expression
    if kind is Kind.VARIABLE:
        value = frame.f_locals.get(value, UNKNOWN)
    elif kind is Kind.GLOBAL:
        value = frame.f_globals.get(value, frame.f_builtins.get(value, UNKNOWN))
    for step in steps:
        if value is not UNKNOWN:
            is_name = isinstance(step, str)
            value = _attribute(value, step) if is_name else _item(value, evaluate(step, frame))  # type: ignore[arg-type]
    return value
