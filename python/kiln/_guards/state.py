"""Finds the Python state that a call could read, as its code runs, and has guards watch it."""

import dis
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Refusal
from kiln._dispatch import rates
from kiln._guards import natives, rules
from kiln._recording import scalars

_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_USES_A_GLOBAL = frozenset(
    dis.opmap[name] for name in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
)
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
# A class's own guard covers these, which hold nothing that can change.
_INERT = (
    str,
    int,
    float,
    type(None),
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """The globals that it uses, the modules that it imports, and all that may name an attribute."""
    used, imported, high = [], [], 0
    for opcode, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode == _LOAD_GLOBAL:
            used.append(code.co_names[(high | low) >> 1])
        elif opcode in _USES_A_GLOBAL:
            used.append(code.co_names[high | low])
        elif opcode == _IMPORT_NAME:
            imported.append(code.co_names[high | low])
        high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0
    constants = (
        item for c in code.co_consts for item in (c if isinstance(c, tuple | frozenset) else (c,))
    )
    texts = [text for text in constants if isinstance(text, str) and text.isidentifier()]
    return tuple(dict.fromkeys(used)), tuple(imported), (*code.co_names, *texts)


class State:
    """It starts with all that `earlier` watched. `on_tensor` is told of each tensor found."""

    def __init__(
        self,
        types_: _native.Types,
        function: Callable[..., Any] | None,
        roots: list[Any],
        on_tensor: Callable[[torch.Tensor], None],
        earlier: "State | None" = None,
        ignored: Iterable[str] = (),
    ) -> None:
        self.ignored = set(ignored)
        self.guards = _native.Guards(types_, function, roots, {*self.ignored, *scalars.PATCHED})
        # Of attributes, that the code which has run may have used.
        self.names: set[str] = {"__call__", *(earlier.names if earlier else ())}
        self.watched: dict[tuple[int, str | None], tuple[Any, str | None]] = {}
        self.codes: dict[types.CodeType, None] = dict(
            earlier.codes if earlier else {}
        )  # the user's
        self.hidden: list[tuple[Any, Any]] = []  # objects with hidden state, and that state
        self.reads_rates = False  # in code other than PyTorch's
        self._on_tensor: Callable[[torch.Tensor], None] | None = on_tensor
        self._named_modules: set[int] = set(earlier._named_modules if earlier else ())
        self._unnamed: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._inspectors: dict[type, Callable[[Any], None] | None] = {}
        # Its counter moves whenever anyone registers a hook.
        self._classes: set[type] = {torch.utils.hooks.RemovableHandle}
        self._inspected = 0
        for where, name in earlier.watched.values() if earlier else ():
            self._watch(where, name)
        self._inspect_new_objects()

    def add_arguments(self, objects: list[Any]) -> None:
        for value in objects:
            self._inspect(value)
        self._inspect_new_objects()

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        used, imported, names = _names_in(code)
        if places.is_the_users(code.co_filename):
            self.codes[code] = None
        followed: set[int] = set()
        for name in used:
            self._follow(namespace, name, names, followed)
        for name in imported:
            self._follow(sys.modules, name, names, followed)
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for entries in self._unnamed.pop(name, ()):
                    self._watch(entries, name)
        known = len(self.hidden)
        self._inspect_new_objects()
        # PyTorch's own counters only make up names.
        if places.is_pytorchs(code):
            self.hidden[known:] = [
                pair for pair in self.hidden[known:] if not hasattr(pair[0], "__next__")
            ]
        elif not rates.NAMES.isdisjoint(names):
            self.reads_rates = True

    def finish(self) -> None:
        """Lets go of all that only the search needed."""
        self._on_tensor = None
        self._unnamed.clear()
        self._inspectors.clear()
        self.hidden.clear()

    def _watch(self, where: Any, name: str | None) -> None:
        if (id(where), name) in self.watched or (name and where.get(name) is sys.modules):
            return
        self.watched[id(where), name] = where, name
        self.guards.watch(where, name)

    def _follow(
        self, namespace: dict[str, Any], name: str, names: tuple[str, ...], followed: set[int]
    ) -> None:
        """A module that code names is read only by that code's other names."""
        self._watch(namespace, name)
        module = namespace.get(name)
        if not isinstance(module, types.ModuleType) or id(module) in followed:
            return
        followed.add(id(module))
        if not any(map(rules.can_change, type(module).__mro__)) or module.__name__.startswith(
            "torch"
        ):
            self._named_modules.add(id(module))
        entries = vars(module)
        for inner in names:
            if inner in entries:
                self._follow(entries, inner, names, followed)

    def _inspect_new_objects(self) -> None:
        objects = self.guards.objects
        while self._inspected < len(objects):
            fresh, self._inspected = objects[self._inspected :], len(objects)
            for value in fresh:
                self._inspect(value)

    def _inspect(self, value: Any) -> None:
        cls = type(value)
        if cls not in self._inspectors:
            self._inspectors[cls] = self._inspector_for(cls)
        if inspect := self._inspectors[cls]:
            inspect(value)

    def _inspector_for(self, cls: type) -> Callable[[Any], None] | None:
        if issubclass(cls, rules.Wrapper):
            return None
        if issubclass(cls, type):
            return self._add_class
        self._add_class(cls)
        if issubclass(cls, torch.Tensor):
            return self._on_tensor
        if issubclass(cls, types.ModuleType):
            return self._add_module
        if issubclass(cls, functools.partial):
            return self._check_partial
        return self._add_hidden if natives.has_hidden_state(cls) else None

    def _add_entries(self, entries: dict[str, Any], inert: tuple[type, ...]) -> None:
        for name, value in list(entries.items()):
            if type(value) in inert or name in self.ignored or name in scalars.PATCHED:
                continue
            if name in self.names:
                self._watch(entries, name)
            else:
                self._unnamed[name].append(entries)

    def _add_class(self, cls: type) -> None:
        for base in filter(rules.can_change, cls.__mro__):
            if base not in self._classes:
                self._classes.add(base)
                self._watch(base, None)
                self._add_entries(_native.attributes_of(base), _INERT)

    def _add_module(self, module: types.ModuleType) -> None:
        if id(module) not in self._named_modules:
            self._add_entries(vars(module), ())

    def _add_hidden(self, value: Any) -> None:
        self.hidden.append((value, natives.hidden_state(value)))

    @staticmethod
    def _check_partial(partial: Any) -> None:
        inner = partial.func
        if isinstance(inner, types.BuiltinFunctionType) and not natives.is_harmless(inner):
            raise Refusal(f"it may call {natives.name_of(inner)} through functools.partial")
