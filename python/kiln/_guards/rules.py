"""Tells the guards what an object of each type holds. See src/python/guards/types.h."""

import collections
import contextvars
import dataclasses
import enum
import functools
import inspect
import operator
import re
import struct
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kiln import _native
from kiln._guards import caches
from kiln._guards.changes import ABSENT
from kiln._private import core, distributed, eager, natives

DLPACK_API = torch.Tensor.__dlpack_c_exchange_api__
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
PLAIN, TUPLE, LIST, DICT, TENSOR, FUNCTION, CELL, CLASS, WEAK_REFERENCE, MODULE = range(10)
IS_HEAP_TYPE, _IS_IMMUTABLE, _HAS_NO_CONSTRUCTOR = 1 << 9, 1 << 8, 1 << 7
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_WORD = struct.calcsize("P")


class Rule(NamedTuple):
    form: int = PLAIN
    # Only the very same object is alike.
    by_identity: bool = False
    # Nothing depends on which of two equal ones it is.
    is_value: bool = False
    has_attributes: bool = False
    # Whether a call can use it and still be replayed must be judged: see outsiders.py.
    is_reported: bool = False
    # Attributes that belong to Kiln, to Dynamo or to the import system.
    skipped: frozenset[str] | None = None
    # Gives whatever else an object holds.
    contents: Callable[[Any], tuple[Any, ...]] | None = None
    # They are only the order of a dict's keys, which takes two.
    contents_are_order: bool = False
    # If either is given, the contents change only with that dict, or those words of the object.
    changes_with: Callable[[Any], dict[Any, Any]] | None = None
    fields: tuple[int, ...] = ()


class Wrapper:
    """Guards look through one of these, at its `__wrapped__`, and never into its slots."""

    __slots__ = ()
    __wrapped__: Any


def _value(contents: Callable[[Any], tuple[Any, ...]]) -> Rule:
    return Rule(is_value=True, contents=contents)


def _builtin(function: Any) -> tuple[Any, ...]:
    """One that has a module is no method, whatever it is bound to."""
    owner = None if function.__module__ else function.__self__
    return owner, function.__module__, function.__qualname__


def _array(array: Any) -> tuple[Any, ...]:
    elements = tuple(array.flat) if array.dtype.hasobject else array.tobytes()
    return array.shape, array.strides, array.dtype.str, elements


# Kiln does not know what it holds.
OPAQUE = Rule(by_identity=True, is_reported=True)
# It holds nothing that a call could read or change, other than by calling one of its methods.
_INERT = Rule(by_identity=True)
_SET_BY_IMPORT = frozenset(("__builtins__", "__loader__", "__spec__"))
_BY_REPR = _value(lambda value: (repr(value),))
_BYTES = Rule(contents=lambda buffer: (bytes(buffer),))
_ITEMS = Rule(contents=tuple)

# By the native class that an object's memory is laid out by.
_RULES: dict[type, Rule] = {
    object: Rule(),
    # Its native comparison and repr read every attribute.
    types.SimpleNamespace: Rule(contents=lambda own: (vars(own),), changes_with=vars),
    BaseException: Rule(contents=lambda error: error.args),
    list: Rule(LIST),
    dict: Rule(DICT),
    collections.defaultdict: Rule(DICT),
    collections.OrderedDict: Rule(
        DICT, contents=lambda own: tuple(collections.OrderedDict.keys(own)), contents_are_order=True
    ),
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
    types.BuiltinFunctionType: _value(_builtin)._replace(is_reported=True),
    types.MethodWrapperType: _value(operator.attrgetter("__self__", "__name__"))._replace(
        is_reported=True
    ),
    functools.partial: Rule(contents=operator.attrgetter("func", "args", "keywords")),
    property: _value(operator.attrgetter("fget", "fset", "fdel")),
    staticmethod: _value(lambda method: (method.__func__,)),
    classmethod: _value(lambda method: (method.__func__,)),
    weakref.ref: Rule(
        WEAK_REFERENCE, contents=lambda reference: (reference(), reference.__callback__)
    ),
    contextvars.ContextVar: Rule(by_identity=True, contents=lambda v: (v.get(ABSENT),)),
    threading.local: Rule(by_identity=True, contents=lambda own: tuple(vars(own).items())),
    slice: _value(operator.attrgetter("start", "stop", "step")),
    operator.itemgetter: _value(lambda getter: getter.__reduce__()[1]),
    torch.finfo: _BY_REPR,
    torch.iinfo: _BY_REPR,
    re.Pattern: _value(operator.attrgetter("pattern", "flags")),
    struct.Struct: _value(lambda layout: (layout.format,)),
    bytes: _value(lambda text: (bytes.__bytes__(text),)),
    range: _BY_REPR,
    complex: _BY_REPR,
    # Each layer of a cache may hold one, and its repr is slow.
    torch.device: _value(functools.cache(lambda device: (repr(device),))),
    int: _value(lambda number: (int.__int__(number),)),
    float: _value(lambda number: (float.__float__(number),)),
    str: _value(lambda text: (str.__str__(text),)),
}

# For classes whose modules may not have been imported.
_RULES_BY_NAME = {
    "numpy.ndarray": Rule(contents=_array),
    "numpy.generic": _value(lambda scalar: (scalar.tobytes(),)),
    "array.array": _BYTES,
    distributed.PLACEMENT: _value(distributed.fields_of_placement),
    **dict.fromkeys(("decimal.Decimal", "datetime.date", "datetime.timedelta"), _BY_REPR),
    **dict.fromkeys(
        (
            "_abc._abc_data",
            "_collections._tuplegetter",
            "collections._tuplegetter",
            "_random.Random",
            "_thread.RLock",
            "_thread.lock",
            "builtins.PyCapsule",
            "builtins.instancemethod",
            "numpy._ArrayFunctionDispatcher",
            "numpy.dtype",
            "numpy.ufunc",
        ),
        _INERT,
    ),
}

_NEVER_CHANGED = (
    *natives.INERT,
    dataclasses.Field,
    inspect.Signature,
    inspect.Parameter,
    types.CodeType,
    types.EllipsisType,
    types.GenericAlias,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.NotImplementedType,
    types.UnionType,
)


def is_written_in_python(cls: type) -> bool:
    """Many native classes can be changed too, but only those have native methods of their own."""
    if cls.__flags__ & (IS_HEAP_TYPE | _IS_IMMUTABLE) != IS_HEAP_TYPE:
        return False
    if type(cls).__name__.startswith(("pybind11_", "nb_type")):
        return False
    members = vars(cls).values()
    kinds = set(map(type, members))
    if any(kind.__name__ in ("cython_function_or_method", "instancemethod") for kind in kinds):
        return False
    return kinds.isdisjoint(_NATIVE_METHODS) or not any(
        type(member) in _NATIVE_METHODS and member.__objclass__ is cls for member in members
    )


def native_base(cls: type) -> type:
    return next(
        base
        for base in cls.__mro__
        if not is_written_in_python(base)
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
    base = native_base(cls)
    if hasattr(base, "__members__") and not is_written_in_python(base):  # an enum of pybind11's
        return _BY_REPR
    return _RULES.get(BaseException if issubclass(base, BaseException) else base, OPAQUE)


def _with_slots(rule: Rule, cls: type) -> Rule:
    getters = [rule.contents] if rule.contents else []
    if issubclass(cls, collections.defaultdict):
        getters.append(lambda own: (own.default_factory,))
    if slots := slots_of(cls):
        getters.append(functools.partial(slot_values, slots))
    if getters == [rule.contents] or not getters:
        return rule
    return rule._replace(
        contents=lambda own: tuple([getter(own) for getter in getters]),
        contents_are_order=False,
        changes_with=None,
        fields=_slot_words(cls) if slots and len(getters) == 1 else (),
    )


def rule_for(cls: type) -> Rule:
    if issubclass(cls, torch.Tensor):
        return _with_slots(Rule(TENSOR, has_attributes=True, skipped=eager.DYNAMOS_NOTES), cls)
    if issubclass(cls, type):
        skipped = frozenset([eager.MODULE_CALL_OVERRIDE])
        return Rule(CLASS, True, has_attributes=True, is_reported=True, skipped=skipped)
    if cls is object or issubclass(cls, _NEVER_CHANGED) or cls.__module__ == typing.__name__:
        return _INERT
    if issubclass(cls, types.ModuleType):
        return Rule(by_identity=True, has_attributes=True, skipped=_SET_BY_IMPORT)
    if issubclass(cls, enum.Enum | natives.CustomOp):
        return Rule(by_identity=True, has_attributes=True)
    if cls is caches.Cached:
        return OPAQUE._replace(has_attributes=True)
    if cls is caches.Entries:
        return Rule(contents=caches.Entries.now, changes_with=operator.attrgetter("table"))
    has_attributes = bool(cls.__dictoffset__)
    if issubclass(cls, Wrapper):
        return Rule(contents=lambda wrapper: (wrapper.__wrapped__,), has_attributes=has_attributes)
    rule = _native_rule(cls)
    if rule.by_identity:
        return rule
    if issubclass(cls, torch.nn.Module):
        rule = rule._replace(form=MODULE)
    # A subclass of a number or a string can have attributes, unlike a method.
    has_attributes &= not rule.is_value or is_written_in_python(cls)
    is_value = rule.is_value and not has_attributes
    return _with_slots(rule._replace(has_attributes=has_attributes, is_value=is_value), cls)


def holds_attributes_in(value: Any, entries: dict[str, Any]) -> bool:
    if isinstance(value, type):
        return _native.attributes_of(value) is entries
    return (
        bool(type(value).__dictoffset__) and object.__getattribute__(value, "__dict__") is entries
    )


def ask_subclass(tensor: torch.Tensor, name: str) -> Any:
    with natives.without_overrides():
        found = vars(natives.TensorBase)[name].__get__(tensor)
        return found() if isinstance(found, types.BuiltinMethodType) else found


def unusual_facts(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Of one that is not plain memory. A call that uses it in an op is not replayed."""
    with natives.without_overrides():
        sizes = () if tensor.is_nested else tuple(tensor.shape)
        return sizes, tensor.dtype, str(tensor.device), tensor.layout, tensor.requires_grad


class Specimens:
    """For finding fields by experiment. See src/python/guards/fields.cpp."""

    def __init__(self) -> None:
        def bump(instance: Specimens, by: int = 1, *, times: int = 1) -> None:
            instance.count += by * times * step

        step, self.count, self.function = 1, 0, bump
        self.edits = (
            bump,
            lambda instance: setattr(instance, "count", instance.count + 1),
            lambda instance: setattr(instance, "extra", 0),
            lambda instance: delattr(instance, "extra"),
        )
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
