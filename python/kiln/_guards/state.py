"""Finds the Python state that a call could read, as its code runs.

Names are pooled over all of that code, since one function's global is another's argument. An
attribute counts if any of it has the name, or if something reads the whole object.
"""

import copy
import importlib.util
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Refusal
from kiln._guards import rules
from kiln._guards.changes import ABSENT, StateChange, changes_of
from kiln._guards.uses import Import
from kiln._guards.variation import Opened
from kiln._private.natives import words

# A function, and what it must give.
Question = tuple[Callable[[], Any], Any]
_ANSWERS = (type(None), int, float, str, tuple, list, torch.device, torch.dtype)

_NOT_CALLED_NATIVELY = words(
    """
    __abstractmethods__ __annotations__ __builtins__ __dict__ __doc__ __weakref__
    __dlpack_c_exchange_api__ __torch_dispatch__
    """
)
# What the interpreter, PyTorch and NumPy look up for themselves.
_READ_NATIVELY = frozenset(
    {
        name
        for cls in (
            type,
            int,
            float,
            complex,
            list,
            dict,
            property,
            torch.Tensor,
            types.GeneratorType,
        )
        for name in dir(cls)
        if name.startswith("__")
    }.difference(_NOT_CALLED_NATIVELY).union(
        words(
            """
        __array_function__ __array_interface__ __array_ufunc__ __bytes__ __class_getitem__ __enter__
        __exit__ __fspath__ __getattr__ __imatmul__ __length_hint__ __missing__ __set_name__ forward
        setup_context keys
        """
        )
    )
)


@dataclass
class Reads:
    """All that some code can read. It holds none of a call's arguments."""

    # Of attributes; and the code that has run, whose closures and defaults count.
    names: set[Any] = field(default_factory=lambda: set(_READ_NATIVELY))
    called: set[str] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)
    whole_ids: set[int] = field(default_factory=set)
    # By ids: a dict, a key and whether its value is opened; or an object and None twice.
    watched: dict[tuple[int, Any], tuple[Any, Any, bool | None]] = field(default_factory=dict)
    questions: dict[Callable[[], Any], Any] = field(default_factory=dict)
    # The functions that the code can make.
    inner_code: set[types.CodeType] = field(default_factory=set)
    users_code: dict[types.CodeType, None] = field(default_factory=dict)

    def copy(self) -> "Reads":
        return Reads(**{name: copy.copy(value) for name, value in vars(self).items()})


class Substitutes(Protocol):
    """Stand-ins, which a survey looks through. See _symbolic/stand_ins.py."""

    originals: dict[int, Any]
    by_original: dict[int, Any]

    def shadow(self, entries: dict[str, Any], name: str, value: Any, file: str) -> Any: ...

    def is_own_change(self, container: Any, key: Any) -> bool: ...


class State:
    """It starts from the arguments, as `given`, and from what `reads` has already."""

    def __init__(
        self,
        types_: _native.Types,
        arguments: _native.Arguments,
        given: tuple[tuple[Any, ...], dict[str, Any]],
        reads: Reads,
        on_tensor: Callable[[torch.Tensor], None],
        substitutes: Substitutes | None = None,
    ) -> None:
        self.reads, self.types, self.arguments = reads, types_, arguments
        self.survey = _native.Survey(types_, reads.names, reads.whole_ids)
        self._substitutes = substitutes
        if substitutes:
            self.survey.look_through(
                substitutes.originals, dict.fromkeys(substitutes.by_original, False)
            )
        # What each function must give for whatever takes the place of the object with that id.
        self.facts: dict[tuple[Callable[[Any], Any], int], Any] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._on_tensor = on_tensor
        self._tensor_facts: list[Callable[[Any], Any]] = []
        self._objects_seen = 0
        self._kinds_read_whole: tuple[type, ...] = ()
        self._given = {f"argument {k}": value for k, value in enumerate(given[0])} | given[1]
        self.survey.visit(self._given)
        for where, key, is_opened in list(reads.watched.values()):
            self._visit(where, key, is_opened)

    def _visit(self, where: Any, key: Any, is_opened: bool | None) -> None:
        if is_opened is None:
            self.survey.visit(where)
        else:
            self.survey.visit_entry(where, key, is_opened)

    def watch(self, value: Any) -> None:
        if (id(value), None) not in self.reads.watched:
            self.reads.watched[id(value), None] = value, None, None
            self.survey.visit(value)

    def watch_entry(self, entries: dict[str, Any], key: str, is_opened: bool) -> Any:
        """Gives its value. Of one that is not opened, only the identity is guarded."""
        known = self.reads.watched.get((id(entries), key))
        if known is None or (is_opened and not known[2]):
            self.reads.watched[id(entries), key] = entries, key, is_opened
            self.survey.visit_entry(entries, key, is_opened)
        return entries.get(key, ABSENT)

    def watch_import(self, statement: Import, package: str | None) -> Any:
        """Gives the module that it binds."""
        name = statement.name
        if statement.level:
            name = importlib.util.resolve_name("." * statement.level + name, package or "__main__")
        module = self.watch_entry(sys.modules, name, False)
        if module is ABSENT:
            self.watch_entry(vars(sys), "path", True)
        if statement.has_from:
            return module
        return self.watch_entry(sys.modules, name.partition(".")[0], False)

    def read_names(self, names: Iterable[Any]) -> None:
        if new := [name for name in names if name not in self.reads.names]:
            self.survey.read(new)

    def read_whole(self, value: Any) -> None:
        """With what it finds in its classes."""
        owners = [value, *(value if isinstance(value, type) else type(value)).__mro__]
        if isinstance(value, types.ModuleType | type):
            self.watch(value)
        for owner in owners:
            self.survey.read_whole(owner)

    def read_everything(self, kind: type = object) -> None:
        """For a name that is computed, on any object of that kind. A module or a class that is
        reached as a value, and is not a library's, may be that object too."""
        if kind not in self._kinds_read_whole:
            self._objects_seen, self._kinds_read_whole = 0, (*self._kinds_read_whole, kind)

    def ask_again(self, function: Callable[[], Any]) -> None:
        self.reads.questions.setdefault(function, ABSENT)

    def answer_questions(self) -> None:
        """After the call, which has left the settings as it found them."""
        for function in self.reads.questions:
            try:
                answer = function()
            except (TypeError, RuntimeError):
                answer = ABSENT
            if not isinstance(answer, _ANSWERS) and not hasattr(answer, "__members__"):
                raise Refusal(f"it calls {function.__name__}, which Kiln cannot ask again")
            self.reads.questions[function] = answer

    def hold_fact(self, fact: Callable[[Any], Any], value: Any) -> None:
        if self.survey.has_reached(value):
            self.facts.setdefault((fact, id(value)), fact(value))

    def hold_for_tensors(self, fact: Callable[[Any], Any]) -> None:
        if fact not in self._tensor_facts:
            self._tensor_facts.append(fact)
            for tensor in self._tensors.values():
                self.hold_fact(fact, tensor)

    def meet_new_objects(self) -> None:
        objects = self.survey.objects
        while self._objects_seen < len(objects):
            fresh, self._objects_seen = objects[self._objects_seen :], len(objects)
            for value in fresh:
                is_whole = issubclass(type(value), self._kinds_read_whole)
                if is_whole and not places.is_of_a_library(value):
                    self.survey.read_whole(value)
                if issubclass(type(value), torch.Tensor) and id(value) not in self._tensors:
                    self._tensors[id(value)] = value
                    self._on_tensor(value)
                    for fact in self._tensor_facts:
                        self.hold_fact(fact, value)

    def offer(self, entries: dict[str, Any], name: str, value: Any, file: str) -> None:
        """A global that code in this file is about to use, and which may need a shadow."""
        shadow = self._substitutes and self._substitutes.shadow(entries, name, value, file)
        if shadow and self._substitutes and id(shadow) not in self._substitutes.originals:
            self.watch(shadow)

    def is_shadowed(self, entries: dict[str, Any], name: str) -> bool:
        return self._substitutes is not None and self._substitutes.is_own_change(entries, name)

    def changes(self) -> list[StateChange]:
        """That the call has made so far. Stand-ins must no longer be in their places."""
        # The dict of arguments keeps its own, which shows where dicts are compared item by item.
        found = (x for x in changes_of(self.survey) if x.container is not self._given)
        return [x for x in found if not self.is_shadowed(x.container, x.key)]

    def as_changes(self, written: Iterable[tuple[Any, Any, Any]]) -> list[StateChange]:
        """For places that hold what they did: each holder and key, and that value."""
        changes = []
        for holder, key, old in written:
            if self.is_shadowed(holder, key) or not (
                isinstance(holder, dict | type) or self.survey.has_reached(holder)
            ):
                continue
            if isinstance(holder, dict | type):
                entries = _native.attributes_of(holder) if isinstance(holder, type) else holder
                owners = (x for x in self.survey.objects if rules.holds_attributes_in(x, entries))
                changes.append(StateChange([(key, True)], entries, key, old, next(owners, None)))
            else:
                changes.append(
                    StateChange(
                        [], holder, ABSENT, list(holder) if isinstance(holder, list) else old, None
                    )
                )
        return changes

    def bypassed(self) -> list[Any]:
        """The stand-ins whose originals the call could reach too."""
        own = self._substitutes.by_original if self._substitutes else {}
        return [own[key] for key, is_reached in self.survey.replaced.items() if is_reached]

    def guards(self, settings: list[Question], opened: Opened | None) -> _native.Guards:
        """They expect the state as it is now, but for what `opened` says."""
        reads = self.reads
        watched = list(reads.watched.values())
        # The arguments' key has only the identities of their classes, and of others like those.
        kinds = {cls for cls in set(map(type, self.survey.objects)) if _is_known_by_identity(cls)}
        watched += [(value, None, None) for value in self.survey.objects if type(value) in kinds]
        questions = [*settings, *reads.questions.items()]
        return _native.Guards(
            self.types, self.arguments, watched, reads.names, reads.whole_ids, questions, opened
        )


def _is_known_by_identity(cls: type) -> bool:
    rule = rules.rule_for(cls)
    return rule.by_identity and bool(rule.has_attributes or rule.contents)
