"""Takes a model's arguments and results apart, into the nodes of `structure`."""

import collections
import copy
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kiln._base.errors import KilnError
from kiln._guards import rules
from kiln._loading.structure import Node
from kiln._private import core

_NUMBERS = (int, torch.SymInt)


def _name_of(named: Any) -> str:
    return f"{named.__module__}:{named.__qualname__}"


def from_spec(spec: Any, leaves: Iterator[Node]) -> Node:
    """`spec` is one of PyTorch's TreeSpecs."""
    if spec.is_leaf():
        return next(leaves)
    items = [from_spec(child, leaves) for child in spec.children()]
    cls, keys = spec.type, spec.context
    if cls is collections.namedtuple:
        cls, keys = keys, keys._fields
    elif issubclass(cls, tuple | list):
        return {"kind": "list" if issubclass(cls, list) else "tuple", "items": items}
    elif cls is collections.defaultdict and (factory := constant(keys[0])):
        return {"kind": "dict", "keys": list(keys[1]), "items": items, "factory": factory}
    elif keys and isinstance(keys[0], list):  # a dataclass, with its fields that are None
        keys = keys[0]
    if (
        not isinstance(keys, list | tuple)
        or len(keys) != len(items)
        or not all(isinstance(k, str | int) for k in keys)
    ):
        raise KilnError(f"a package cannot hold the structure of a {cls.__name__}")
    if cls in (dict, collections.OrderedDict):
        return {"kind": "dict", "keys": list(keys), "items": items}
    return {"kind": "record", "class": _name_of(cls), "keys": list(keys), "items": items}


def constant(value: Any) -> Node | None:
    if isinstance(value, enum.Enum):
        return {"global": f"{_name_of(type(value))}.{value.name}"}
    if isinstance(value, torch.SymBool | torch.SymFloat):
        return {"constant": bool(value) if isinstance(value, torch.SymBool) else float(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return {"constant": value}
    if isinstance(value, torch.dtype):
        return {"global": str(value).replace(".", ":")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    return {"global": _name_of(value)} if isinstance(value, type | types.FunctionType) else None


class Opened(NamedTuple):
    """One level of a container or of an object. `node` has no items."""

    node: Node
    items: list[Any]
    with_items: Callable[[list[Any]], Any]


def opened(value: Any) -> Opened | None:
    """Gives None for a tensor, a number or another constant."""
    if isinstance(value, torch.Tensor | torch.SymInt) or constant(value):
        return None
    own = tuple(value) if isinstance(value, torch.Size) else value
    items, spec = core.flatten(own, is_leaf=lambda x: x is not own)
    if not spec.is_leaf():
        node = from_spec(spec, iter([{}] * len(items)))
        return Opened(node, items, lambda new: core.unflatten(new, spec))
    cls = type(value)
    is_plain = rules.native_base(cls) in (object, types.SimpleNamespace) and not rules.slots_of(cls)
    if not (is_plain and hasattr(value, "__dict__")) or isinstance(value, torch.nn.Module):
        raise KilnError(f"a package can neither take nor give a {cls.__name__}")
    keys = list(vars(value))

    def with_items(new: list[Any]) -> Any:
        made = copy.copy(value)
        vars(made).update(zip(keys, new, strict=True))
        return made

    node = {"kind": "object", "class": _name_of(cls), "keys": keys}
    return Opened(node, list(vars(value).values()), with_items)


def with_tensors(value: Any, replace: Callable[[torch.Tensor], Any]) -> Any:
    """Gives a copy, which a call may change."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    level = opened(value)
    return level.with_items([with_tensors(x, replace) for x in level.items]) if level else value


class Encoder:
    """It gathers the tensors, and with `numbers_vary` the integers, that its nodes stand for."""

    def __init__(self, numbers_vary: bool = False) -> None:
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self._numbers_vary = numbers_vary
        self._under_way: set[int] = set()

    def encode(self, value: Any) -> Node:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return {"tensor": len(self.tensors) - 1}
        is_integer = isinstance(value, _NUMBERS) and not isinstance(value, bool | enum.Enum)
        if is_integer and self._numbers_vary:
            self.numbers.append(value)
            return {"number": len(self.numbers) - 1}
        if (level := opened(value)) is None:
            return constant(value) or {}
        if id(value) in self._under_way:
            raise KilnError(f"a package cannot hold a {type(value).__name__} that contains itself")
        self._under_way.add(id(value))
        node = level.node | {"items": list(map(self.encode, level.items))}
        self._under_way.remove(id(value))
        return node


def tensors_in(value: Any) -> list[torch.Tensor]:
    encoder = Encoder()
    encoder.encode(value)
    return encoder.tensors
