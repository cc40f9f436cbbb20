"""Builds a result again, with other tensors in it."""

import collections
import copy
import enum
import types
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from kiln._base.errors import Refusal
from kiln._guards import rules
from kiln._private import eager
from kiln._symbolic import numbers

# Takes the leaves, and the containers made so far by their number.
_Builder = Callable[[list[Any], dict[int, Any]], Any]

_SHARED = (
    type(None),
    type(...),
    int,
    float,
    complex,
    str,
    bytes,
    range,
    type,
    enum.Enum,
    types.ModuleType,
    types.BuiltinFunctionType,
    torch.Size,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
_set_class = vars(object)["__class__"].__set__
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_BASES = (object, types.SimpleNamespace, list, set, *_MAPPINGS)


class Template:
    """`leaves` are the result's tensors, its numbers that vary, and those of its objects whose ids
    are in `known`. `originals` are by the ids of their stand-ins."""

    def __init__(self, result: Any, known: Container[int], originals: Mapping[int, Any]) -> None:
        self.leaves: list[Any] = []
        self._known, self._originals = known, originals
        self._builders: dict[int, _Builder] = {}
        self.build = self._builder(result)
        self._builders.clear()
        self._known, self._originals = (), {}

    def _builder(self, value: Any) -> _Builder:
        cls = type(value)
        if cls in numbers.TYPES:
            return self._number(value.node)
        if not issubclass(cls, tuple):
            value = self._originals.get(id(value), value)
        is_symbolic = cls is torch.Size and not numbers.TYPES.isdisjoint(map(type, value))
        if isinstance(value, _SHARED) and not is_symbolic:
            return lambda leaves, made: value
        if id(value) not in self._builders:
            number = len(self._builders)
            # For an object that contains itself.
            self._builders[id(value)] = lambda leaves, made: made[number]
            self._builders[id(value)] = self._new_builder(value, number)
        return self._builders[id(value)]

    def _number(self, node: Any) -> _Builder:
        if node.is_bool() or node.is_constant():
            value = node.pin()
            return lambda leaves, made: value
        return self._leaf(node)

    def _leaf(self, value: Any) -> _Builder:
        position = len(self.leaves)
        self.leaves.append(value)
        return lambda leaves, made: leaves[position]

    def _new_builder(self, value: Any, number: int) -> _Builder:
        cls = type(value)
        if (
            isinstance(value, torch.Tensor)
            and id(value) not in self._known
            and eager.dispatches_itself(value)
        ):
            if value.grad_fn:
                return self._leaf(value)
            if value.requires_grad:
                raise Refusal("it returns a new leaf that requires grad")
            make = eager.wrapper_like(value)
            return self._tensor_with_attributes(value, lambda leaves: make(), number)
        if id(value) in self._known or (cls is torch.Tensor and not vars(value)):
            return self._leaf(value)
        if isinstance(value, torch.Tensor):
            find = self._leaf(value)
            return self._tensor_with_attributes(value, lambda leaves: find(leaves, {}), number)
        if isinstance(value, tuple) and not cls.__dictoffset__:
            items = [self._builder(item) for item in value]
            new: Any = rules.native_base(cls).__new__
            return lambda leaves, made: new(cls, [item(leaves, made) for item in items])
        if cls.__module__ == "numpy" and not value.dtype.hasobject:
            kept = copy.copy(value)
            return lambda leaves, made: copy.copy(kept)
        if isinstance(value, types.FunctionType) and not (
            value.__closure__ or "<locals>" in value.__qualname__
        ):
            return lambda leaves, made: value
        if rules.native_base(cls) not in _BASES:
            raise Refusal(f"it returns a {cls.__name__}, which Kiln cannot make again")
        return self._container(value, number)

    def _tensor_with_attributes(
        self, tensor: Any, find: Callable[[list[Any]], Any], number: int
    ) -> _Builder:
        cls = type(tensor)
        if rules.slots_of(cls) and not eager.dispatches_itself(tensor):
            raise Refusal(f"it returns a {cls.__name__}, which Kiln cannot make again")
        members = self._members(rules.slots_of(cls), tensor)
        attributes = [(name, self._builder(item)) for name, item in vars(tensor).items()]

        def build(leaves: list[Any], made: dict[int, Any]) -> Any:
            if number not in made:
                made[number] = find(leaves)
                _set_class(made[number], cls)
                for slot, item in members:
                    slot.__set__(made[number], item(leaves, made))
                vars(made[number]).update([(k, item(leaves, made)) for k, item in attributes])
            return made[number]

        return build

    def _members(self, slots: list[Any], value: Any) -> list[tuple[Any, _Builder]]:
        slot_values = zip(slots, rules.slot_values(slots, value), strict=True)
        return [(slot, self._builder(v)) for slot, v in slot_values if v is not ...]

    def _container(self, value: Any, number: int) -> _Builder:
        """Fills a new object through its native class, so that none of the user's code runs."""
        cls = type(value)
        base: Any = rules.native_base(cls)
        is_mapping = base in _MAPPINGS
        held = (
            base.items(value) if is_mapping else base.__iter__(value) if base in (list, set) else ()
        )
        pairs = [(self._builder(k), self._builder(v)) for k, v in held] if is_mapping else []
        items = [] if is_mapping else [self._builder(item) for item in held]
        add = base.add if base is set else list.append
        attributes = [(k, self._builder(v)) for k, v in getattr(value, "__dict__", {}).items()]
        slots = rules.slots_of(cls)
        if base is collections.defaultdict:
            slots.append(vars(base)["default_factory"])
        members = self._members(slots, value)

        def build(leaves: list[Any], made: dict[int, Any]) -> Any:
            if number in made:
                return made[number]
            new = made[number] = base.__new__(cls)
            for key, item in pairs:
                base.__setitem__(new, key(leaves, made), item(leaves, made))
            for item in items:
                add(new, item(leaves, made))
            if attributes:
                new.__dict__.update([(name, item(leaves, made)) for name, item in attributes])
            for slot, item in members:
                slot.__set__(new, item(leaves, made))
            return new

        return build
