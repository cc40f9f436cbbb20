"""Judges the native things within a call's reach, since using most of them raises no event."""

import inspect
import io
import operator
import sys
import types
from typing import Any

from kiln import _native
from kiln._base import places
from kiln._base.errors import Refusal
from kiln._guards import caches, natives, reflection, rules
from kiln._guards.natives import Effect
from kiln._guards.state import State
from kiln._private import natives as pytorch

NATIVE_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
)
_NAMING = (operator.attrgetter, operator.methodcaller)


def _is_harmless_unseen(function: Any) -> bool:
    """Whether native code may call it, as `map` and `functools.partial` do."""
    # It only makes an object, and a class that may be called is judged for itself.
    if function.__name__ == "__new__":
        return True
    effect = natives.effect_of(function)
    if effect is Effect.REFLECTS:
        return natives.is_method(function)
    return effect in (Effect.NONE, Effect.TOUCHES_SETTINGS) or (
        effect is Effect.READS_VALUES and function.__name__ != "tolist"
    )


def _is_of_numpys_random(value: Any) -> bool:
    """A generator, or one of the Cython functions that use them."""
    home = getattr(value if callable(value) else type(value), "__module__", None)
    return isinstance(home, str) and home.startswith("numpy.random")


def _state_of(generator: Any) -> str:
    if hasattr(generator, "get_state"):
        state = generator.get_state(legacy=False)
    else:
        state = getattr(generator, "bit_generator", generator).state
    return repr(pytorch.map_leaves(lambda x: x.tobytes() if hasattr(x, "tobytes") else x, state))


def _is_only_written(stream: Any) -> bool:
    is_standard = any(stream is own for own in (sys.stdout, sys.stderr))
    return isinstance(stream, io.IOBase) and (is_standard or stream.closed or not stream.readable())


class Outsiders:
    def __init__(self, state: State) -> None:
        self._state = state
        self.reaches_setters = False
        self._reports_seen = 0
        self._caches: dict[int, caches.Entries] = {}
        # NumPy's, by id, with their states. A draw from one raises no event, but shows in that.
        self._generators: dict[int, tuple[Any, str]] = {}

    def meet_new(self) -> None:
        """Some of them lead to more state, which must be seen before the call can change it."""
        state, reports = self._state, self._state.survey.reports
        while self._reports_seen < len(reports):
            fresh, self._reports_seen = reports[self._reports_seen :], len(reports)
            for value, _, _ in fresh:
                if type(value) is caches.Cached and id(value) not in self._caches:
                    self._caches[id(value)] = caches.Entries(value)
                    self._caches[id(value)].take_new(self._can_be_asked_for)
                    state.read_names(["__wrapped__"])
                    state.watch(self._caches[id(value)])
                elif isinstance(value, NATIVE_CALLABLES):
                    self._note_setter(value)
                elif _is_of_numpys_random(value):
                    own = sys.modules["numpy"].random.rand.__self__ if callable(value) else value
                    self._generators.setdefault(id(own), (own, _state_of(own)))
                elif type(value) in _NAMING:
                    paths = value.__reduce__()[1]
                    is_getter = type(value) is operator.attrgetter
                    reflection.read_dotted(state, paths if is_getter else paths[:1] or [None])

    def _note_setter(self, function: Any) -> None:
        self.reaches_setters |= pytorch.touches_settings(function.__name__)

    def _can_be_asked_for(self, key: Any) -> bool:
        """No call can hit an entry whose key holds a tensor that another made and dropped."""
        parts = key if isinstance(key, tuple) else (key,)
        tensors = (x for x in parts if issubclass(type(x), pytorch.TensorBase))
        return all(map(self._state.survey.has_reached, tensors))

    def judge(self, value: Any, is_called: bool, is_passed: bool) -> None:
        """Of a native function or a class. A function that is called raises an event."""
        if isinstance(value, type):
            if is_called and not _is_of_numpys_random(value) and not natives.is_known_class(value):
                raise Refusal(f"it may make a {value.__name__}, whose state is native")
        elif is_passed and natives.effect_of(value) is Effect.ANSWERS:
            self._state.ask_again(value)
        elif is_passed and not _is_harmless_unseen(value):
            raise Refusal(f"it passes {natives.name_of(value)} as a value, so its calls are unseen")
        elif is_passed:
            self._note_setter(value)

    def judge_all(self) -> None:
        """Once all the code has run."""
        state, reads = self._state, self._state.reads
        for value, name, path in state.survey.reports:
            try:
                if isinstance(value, (*NATIVE_CALLABLES, type)):
                    is_called = name in reads.called
                    self.judge(value, is_called, name in reads.passed or not is_called)
                else:
                    self._judge_object(value)
            except Refusal as refusal:
                keys = state.survey.keys_to(path)
                line = places.line_that_reads(keys, reads.users_code)
                raise Refusal(f"{refusal}: {places.spell(keys)}", line=line) from None
        for name in reads.passed:
            method = vars(pytorch.TensorBase).get(name)
            if isinstance(method, NATIVE_CALLABLES) and not _is_harmless_unseen(method):
                line = places.line_that_reads([(name, True)], reads.users_code)
                raise Refusal(
                    f"it passes Tensor.{name} as a value, so its calls are unseen", line=line
                )

    def _judge_object(self, value: Any) -> None:
        cls = type(value)
        if cls is types.GeneratorType:
            has_begun = inspect.getgeneratorstate(value) != inspect.GEN_CREATED
            if has_begun and value.gi_code in self._state.reads.names:
                raise Refusal("it advances a generator")
        elif cls is pytorch.ScriptFunction:
            if work := pytorch.unseen_work_of(value):
                raise Refusal(f"it may call a TorchScript function that uses {work}")
        elif _is_of_numpys_random(value):
            for generator, before in self._generators.values():
                if _state_of(generator) != before:
                    raise Refusal(f"it draws from NumPy's {type(generator).__name__}")
        elif not (
            cls in (caches.Cached, *_NAMING)
            or _is_only_written(value)
            or pytorch.is_packed_weight(value)
            or pytorch.only_numbers_classes(value)
        ):
            raise Refusal(f"it can reach a {cls.__name__}, whose state is native")

    def caches_in_vain(self) -> set[int]:
        return {key for key, entries in self._caches.items() if entries.has_keys_in_vain}

    def take_new_entries(self) -> tuple[bool, bool]:
        """Whether the call has added to any lru_cache, and whether it put new objects there.

        Without those, the next call would find just the values that this one computed.
        """
        state = self._state
        new = [
            entry
            for entries in self._caches.values()
            for entry in entries.take_new(self._can_be_asked_for)
        ]
        held = _native.Arguments(state.types, (*new,), {})
        return bool(new), any(
            not state.survey.has_reached(value) and not rules.rule_for(type(value)).by_identity
            for value in (*held.objects, *held.roots)
        )
