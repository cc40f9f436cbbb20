"""Numbers that note how they are used.

Arithmetic builds an expression, a comparison adds a condition, and any other use pins the value.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from kiln import _native

_HIGHEST_POWER = 4


class _StandIn:
    """Both classes get copies of these. With a second base, no SymInt could be given either."""

    node: Any

    def __init__(self, node: _native.Number) -> None:
        self.node = node

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self.node.pin(), name)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return number_for(self.node.neg())

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (self.node.pin(),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return __import__("numpy").array(self.node.pin(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(pinned, args), **kwargs)

    def __sym_max__(self, other: Any) -> Any:
        return larger(self, other)

    def __sym_min__(self, other: Any) -> Any:
        return smaller(self, other)

    def __sym_float__(self) -> Any:
        return operator.mul(self, 1.0)


class Int(torch.SymInt):
    node: Any
    __class__ = property(lambda self: int)

    def __index__(self) -> int:
        return self.node.pin()  # type: ignore[no-any-return]

    def __abs__(self) -> Any:
        return number_for(self.node.sym_max(self.node.neg()))

    def __invert__(self) -> Any:
        return -self - 1

    def __round__(self, digits: Any = None) -> Any:
        return self if digits is None else round(self.node.pin(), digits)

    __floor__ = __ceil__ = __trunc__ = _StandIn.__pos__


class Float(torch.SymFloat):
    node: Any
    __class__ = property(lambda self: float)

    def __abs__(self) -> Any:
        return apply(math.fabs, self)

    def __floor__(self) -> Any:
        return apply(math.floor, self)

    def __ceil__(self) -> Any:
        return apply(math.ceil, self)

    def __trunc__(self) -> Any:
        return apply(math.floor if self >= 0 else math.ceil, self)

    def __round__(self, digits: Any = None) -> Any:
        return apply(round, self) if digits is None else round(self.node.pin(), digits)


class OpenComparison(torch.SymBool):
    """For a package, one whose answer depends on data. It may be required or branched on."""

    node: Any

    def __init__(self, node: _native.Number, compare: Callable[..., Any], *sides: Any) -> None:
        self.node, self._compare, self._sides = node, compare, sides

    def __bool__(self) -> bool:
        return self.node.pin()  # type: ignore[no-any-return]

    def as_tensor(self) -> Any:
        dtype = torch.float64 if any(isinstance(x, float) for x in self._sides) else torch.int64
        return self._compare(*(torch.full((), x, dtype=dtype) for x in self._sides))


def is_required(condition: Any) -> bool:
    """Holds data to a condition that is true in this call."""
    is_symbolic = isinstance(condition, torch.SymBool)
    return bool(condition.node.expect_true("", 0) if is_symbolic else condition)


def is_one(size: Any) -> bool:
    """A size that has a stand-in is never taken for one that broadcasts."""
    return type(size) is int and size == 1


def is_from_data(size: Any) -> bool:
    """For a package."""
    return type(size) is Int and not size.node.has_hint()


# PyTorch makes plain SymInts and SymFloats where the patch below is not in place.
TYPES = frozenset((Int, Float, torch.SymInt, torch.SymFloat, torch.SymBool, OpenComparison))


def number_for(node: Any) -> Any:
    """A plain number if nothing in it varies."""
    if type(node) is not _native.Number:
        return node
    if node.is_constant():
        return node.hint
    kind: Any = Int if node.is_int() else Float
    return kind(node)


def pinned(value: Any) -> Any:
    return value.node.pin() if type(value) in TYPES else value


def constant_difference(new: Any, old: Any) -> int | None:
    if type(new) is not Int or type(old) is not Int:
        return None
    step: int | None = new.node.sub(old.node).maybe_as_int()
    return step


def apply(function: Callable[[Any], Any], number: Any) -> Any:
    """One of the functions in src/runtime/arithmetic.h."""
    plain = function(number.node.hint)
    node = number.node.apply(function.__name__)
    return plain if node is None else number_for(node)


def _node_of(value: Any, beside: _native.Number) -> Any:
    """None for anything but a stand-in, a float or an integer of ordinary size."""
    cls = type(value)
    if cls in TYPES:
        return value.node
    if cls is float:
        return beside.wrap_float(value)
    return beside.wrap_int(value) if cls in (int, bool) and value.bit_length() < 62 else None


def _extreme(name: str, a: Any, b: Any) -> Any:
    beside = (a if type(a) in TYPES else b).node
    first, second = _node_of(a, beside), _node_of(b, beside)
    if first is None or second is None:
        return (max if name == "sym_max" else min)(a, b)
    return number_for(getattr(first, name)(second))


larger = functools.partial(_extreme, "sym_max")
smaller = functools.partial(_extreme, "sym_min")


def _symbolic(name: str, a: Any, b: Any) -> Any:
    """None if the result cannot be followed."""
    if not (a.is_int() and b.is_int()):
        return None if name in ("floordiv", "mod") else getattr(a, name)(b)
    if name in ("add", "sub", "mul", "pow") and not a.keep_from_overflowing(b):
        return None
    if name in ("floordiv", "mod"):
        b.ne(b.wrap_int(0)).expect_true()
    if name != "pow":
        return getattr(a, name)(b)
    total = a.wrap_int(1) if 0 <= b.pin() <= _HIGHEST_POWER else None
    for _ in range(b.hint):
        total = total and _symbolic("mul", total, a)
    return total


def _operator(name: str, is_followed: bool, is_reflected: bool) -> Callable[[Any, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float | complex) and not hasattr(
            other, "__array_interface__"
        ):
            return NotImplemented
        order = slice(None, None, -1 if is_reflected else 1)
        if is_followed and (node := _node_of(other, self.node)) is not None:
            a, b = (self.node, node)[order]
            # Python raises whatever error there is.
            plain = function(a.hint, b.hint)
            if (result := _symbolic(name, a, b)) is not None:
                if type(plain) is not bool:
                    return number_for(result)
                if result.is_open():
                    return OpenComparison(result, function, *(self, other)[order])
                return result.pin()
        return function(*(self.node.pin(), pinned(other))[order])

    return method


def _pinning(convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: convert(self.node.pin(), *args)


def _add_methods() -> None:
    followed = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    for name in (*followed, "lshift", "rshift", "and", "or", "xor"):
        setattr(_StandIn, f"__{name}__", _operator(name, name in followed, False))
        setattr(_StandIn, f"__r{name}__", _operator(name, name in followed, True))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(_StandIn, f"__{name}__", _operator(name, True, False))
    for convert in (int, float, complex, hash, repr, str, format):
        setattr(_StandIn, f"__{convert.__name__}__", _pinning(convert))
    for cls in (Int, Float):
        for name, method in vars(_StandIn).items():
            if callable(method):
                setattr(cls, name, method)


_add_methods()
_set_class = vars(object)["__class__"].__set__


def _patch(base: Any, cls: type) -> _native.Patch:
    """PyTorch's native code makes the SymInts that it returns, so this is the only hook."""
    original = base.__init__

    def initialize(self: Any, node: Any) -> None:
        original(self, node)
        if type(node) is _native.Number:
            _set_class(self, cls)

    return _native.Patch(base, {"__init__": initialize})


_PATCHES = _patch(torch.SymInt, Int), _patch(torch.SymFloat, Float)
# For _native.call_within.
AS_STAND_INS = [(patch.apply, patch.undo) for patch in _PATCHES]
