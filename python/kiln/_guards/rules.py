"""Tells the guards what an object of each type holds. See src/python/guards/types.h."""

import collections
import contextvars
import dataclasses
import enum
import functools
import inspect
import logging
import operator
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._private import core, eager
from kiln._programs import host

DLPACK_API = host.DLPACK_API
PLAIN, TUPLE, LIST, DICT, TENSOR, FUNCTION, CELL, NAMESPACE, MODULE = range(9)
_IS_HEAP_TYPE, _IS_IMMUTABLE, _HAS_NO_CONSTRUCTOR = 1 << 9, 1 << 8, 1 << 7


_WORD = struct.calcsize("P")


class Rule(NamedTuple):
    form: int = PLAIN
    by_identity: bool = False
    is_value: bool = False
    has_attributes: bool = False
    skipped: frozenset[str] | None = None
    contents: Callable[[Any], tuple[Any, ...]] | None = None
    fields: tuple[int, ...] = ()


class Wrapper:
    """Guards look through one of these, at its `__wrapped__`."""

    __wrapped__: Callable[..., Any]


def _value(contents: Callable[[Any], tuple[Any, ...]]) -> Rule:
    return Rule(is_value=True, contents=contents)


def _builtin(function: Any) -> tuple[Any, ...]:
    owner = None if isinstance(function.__self__, types.ModuleType) else function.__self__
    return owner, function.__module__, function.__qualname__


def _array(array: Any) -> tuple[Any, ...]:
    elements = tuple(array.flat) if array.dtype.hasobject else array.tobytes()
    return array.shape, array.strides, array.dtype.str, elements


_OPAQUE = Rule(by_identity=True)
_BY_REPR = _value(lambda value: (repr(value),))
_BYTES = Rule(contents=lambda buffer: (bytes(buffer),))
_ITEMS = Rule(contents=tuple)

# By the native class that an object's memory is laid out by.
_RULES: dict[type, Rule] = {
    object: Rule(),
    types.SimpleNamespace: Rule(),
    list: Rule(LIST),
    dict: Rule(DICT),
    collections.defaultdict: Rule(DICT),
    collections.OrderedDict: Rule(DICT, contents=tuple),
    collections.deque: _ITEMS,
    set: _ITEMS,
    frozenset: _value(tuple),
    type({}.keys()): _ITEMS,
    type({}.values()): _ITEMS,
    type({}.items()): _ITEMS,
    types.MappingProxyType: Rule(contents=lambda proxy: tuple(proxy.items())),
    bytearray: _BYTES,
    memoryview: _BYTES,
    types.FunctionType: Rule(FUNCTION),
    types.CellType: Rule(CELL),
    types.MethodType: _value(operator.attrgetter("__func__", "__self__")),
    types.BuiltinFunctionType: _value(_builtin),
    functools.partial: Rule(contents=operator.attrgetter("func", "args", "keywords")),
    property: _value(operator.attrgetter("fget", "fset")),
    staticmethod: _value(lambda method: (method.__func__,)),
    classmethod: _value(lambda method: (method.__func__,)),
    weakref.ref: Rule(contents=lambda reference: (reference(),)),
    contextvars.ContextVar: Rule(by_identity=True, contents=lambda v: (v.get(None),)),
    threading.local: Rule(by_identity=True, contents=lambda own: tuple(vars(own).items())),
    slice: _value(operator.attrgetter("start", "stop", "step")),
    range: _BY_REPR,
    complex: _BY_REPR,
    torch.device: _BY_REPR,
    int: _value(lambda number: (int.__int__(number),)),
    float: _value(lambda number: (float.__float__(number),)),
    str: _value(lambda text: (str.__str__(text),)),
}

# For classes whose modules may not have been imported.
_RULES_BY_NAME = {
    "numpy.ndarray": Rule(contents=_array),
    "numpy.generic": _value(lambda scalar: (scalar.tobytes(),)),
    "array.array": _BYTES,
    "decimal.Decimal": _BY_REPR,
}

_SKIPPED = {
    torch.nn.Module: frozenset(
        (
            "_state_dict_hooks",
            "_state_dict_pre_hooks",
            "_load_state_dict_pre_hooks",
            "_load_state_dict_post_hooks",
            "_non_persistent_buffers_set",
            # These change only together with the hooks that they describe.
            "_forward_hooks_with_kwargs",
            "_forward_hooks_always_called",
            "_forward_pre_hooks_with_kwargs",
        )
    ),
    logging.Logger: frozenset(("_cache", "handlers", "manager")),
    logging.Manager: frozenset(("loggerDict",)),
}


_NEVER_CHANGED = (enum.Enum, core.Operator, dataclasses.Field, inspect.Signature)


def can_change(cls: type) -> bool:
    return cls.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE) == _IS_HEAP_TYPE


def native_base(cls: type) -> type:
    return next(
        base
        for base in cls.__mro__
        if not can_change(base)
        or base.__flags__ & _HAS_NO_CONSTRUCTOR
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def slots_of(cls: type) -> list[Any]:
    return [
        member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def slot_values(slots: list[Any], instance: Any) -> tuple[Any, ...]:
    """With Ellipsis for one that is not set."""
    values = []
    for slot in slots:
        try:
            values.append(slot.__get__(instance))
        except AttributeError:
            values.append(...)
    return tuple(values)


def _slot_words(cls: type) -> tuple[int, ...]:
    """Slots follow the native base's fields, among pointers to a dict and weak references."""
    offsets = range(native_base(cls).__basicsize__, cls.__basicsize__, _WORD)
    return tuple(
        at // _WORD for at in offsets if at not in (cls.__dictoffset__, cls.__weakrefoffset__)
    )


def _native_rule(cls: type) -> Rule:
    for base in cls.__mro__:
        if rule := _RULES_BY_NAME.get(f"{base.__module__}.{base.__name__}"):
            return rule
    if issubclass(cls, tuple):
        return Rule(TUPLE, is_value=not cls.__dictoffset__)
    return _RULES.get(native_base(cls), _OPAQUE)


def rule_for(cls: type) -> Rule:
    if issubclass(cls, torch.Tensor):
        plain = Rule(TENSOR, has_attributes=True, skipped=eager.DYNAMOS_NOTES)
        return plain if cls in host.TENSOR_TYPES else _OPAQUE
    if issubclass(cls, type | types.ModuleType):
        return Rule(NAMESPACE, by_identity=True)
    if issubclass(cls, Wrapper):
        return Rule(contents=lambda wrapper: (wrapper.__wrapped__,))
    if cls is object or issubclass(cls, _NEVER_CHANGED):
        return _OPAQUE
    rule = _native_rule(cls)
    if issubclass(cls, torch.nn.Module) and not rule.by_identity:
        rule = rule._replace(form=MODULE)
    if slots := slots_of(cls):
        inner = rule.contents or (lambda _: ())
        rule = rule._replace(
            contents=lambda own: (inner(own), slot_values(slots, own)),
            fields=() if rule.contents else _slot_words(cls),
        )
    has_attributes = (
        bool(cls.__dictoffset__) and not rule.is_value and cls is not collections.OrderedDict
    )
    skipped = next((names for base, names in _SKIPPED.items() if issubclass(cls, base)), None)
    return rule._replace(has_attributes=has_attributes, skipped=skipped)


class Specimens:
    """For finding fields by experiment. See src/python/guards/fields.cpp."""

    def __init__(self) -> None:
        def bump(instance: Specimens, by: int = 1, *, times: int = 1) -> None:
            instance.count += by * times * step

        step, self.count, self.bump = 1, 0, bump
        with torch.inference_mode(False), torch.enable_grad(), core.without_modes():
            self.plain, self.leaf, self.frozen = (torch.ones(1, device="cpu") for _ in range(3))
            self.frozen.requires_grad_().requires_grad_(False)
            self.inner = self.leaf.requires_grad_().neg()
            self._retyped = self.plain.int()
        self.address_of_plain = core.impl_address(self.plain)

    def retype_plain(self) -> None:
        self.plain.data = self._retyped


@functools.cache
def _fields() -> _native.Fields:
    return _native.Fields(Specimens(), DLPACK_API)


def new_types() -> _native.Types:
    """It keeps alive each class that it has met, so each compiled function has its own."""
    return _native.Types(sys.modules[__name__], _fields())
