"""Sees, through Python's profiling hook, which code and which native callables a call runs."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType, GeneratorType
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Refusal
from kiln._guards import natives
from kiln._guards.state import State
from kiln._private import eager
from kiln._recording.tape import Tape

_LONGEST_LIST = 64
# Kiln's code that only passes a call on, and so is watched like the user's.
_PASSES_THROUGH = places.KILN + "_compile/module.py"
_SKIPPED = places.KILN + "_dispatch/function.py"


class Watcher:
    """Only what runs under the tape's dispatch mode counts. `state` is called when first needed."""

    def __init__(
        self, tape: Tape, state: Callable[[], State], has_ended: Callable[[], bool]
    ) -> None:
        self._tape, self._state, self._has_ended = tape, state, has_ended
        self._calls_next = False
        self._codes: set[CodeType] = set()
        self.runs_backward = False

    def start(self) -> None:
        """On this thread, until `stop` or until the first event after it has ended."""
        previous: Any = sys.getprofile()
        if not isinstance(previous, _native.Profiler):
            sys.setprofile(_native.Profiler(self._on_code, self._on_native, previous))
        elif previous.on_code != self._on_code:
            sys.setprofile(_native.Profiler(self._on_code, self._on_native, previous.previous))

    @staticmethod
    def stop() -> None:
        profiler: Any = sys.getprofile()
        if not isinstance(profiler, _native.Profiler):
            return
        previous = profiler.previous
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile, which before Python 3.12 uses the same hook
            previous.enable()

    def check_hidden_state(self, state: State) -> None:
        for value, before in state.hidden:
            if self._may_have_advanced(value, before):
                self._tape.refuse(Refusal(f"it advances a {type(value).__name__}"))

    def _may_have_advanced(self, value: Any, before: Any) -> bool:
        if isinstance(value, GeneratorType):
            return value.gi_code in self._codes
        return (before is None and self._calls_next) or natives.hidden_state(value) != before

    def _is_looking(self) -> bool:
        if self._has_ended():
            self.stop()
            return False
        return eager.mode_count() > 0 and not self._tape.refusal

    def _on_code(self, frame: FrameType) -> int:
        code = frame.f_code
        file = code.co_filename
        is_ours = file.startswith(places.KILN) and file != _PASSES_THROUGH
        if (
            is_ours
            or file.startswith("<frozen importlib")
            or frame.f_globals.get("__name__") == "warnings"
        ):
            return _native.Profiler.KNOWN if file == _SKIPPED else _native.Profiler.MUTED
        if not self._is_looking():
            return _native.Profiler.ASK_AGAIN
        if eager.enters_dynamo(code):
            self._tape.refuse(Refusal("it calls a function that torch.compile has compiled"))
        if eager.is_dynamos(code):
            return _native.Profiler.KNOWN
        self._codes.add(code)
        self.runs_backward |= code is torch.autograd.backward.__code__
        try:
            with self._tape.paused():
                self._state().add_code(code, frame.f_globals)
        except Refusal as refusal:
            self._tape.refuse(refusal)
        return _native.Profiler.KNOWN

    def _on_native(self, function: Any) -> int:
        if not self._is_looking():
            return _native.Profiler.ASK_AGAIN
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name == "tolist" and isinstance(owner, torch.Tensor):
            self._read_elements(owner)
        elif not natives.is_harmless(function):
            if not (name == "set_state" and places.is_in_checkpointing()):
                reason = Refusal(f"it calls {natives.name_of(function)}")
                self._tape.refuse(reason, may_pass=places.is_in_logging())
        else:
            self._calls_next |= function is next
            self._tape.depends_on_offsets |= name == "storage_offset"
            return _native.Profiler.KNOWN
        return _native.Profiler.ASK_AGAIN

    def _read_elements(self, tensor: torch.Tensor) -> None:
        if tensor.numel() > _LONGEST_LIST:
            self._tape.refuse(Refusal(f"it reads {tensor.numel()} values with Tensor.tolist"))
            return
        for element in tensor.detach().reshape(-1):
            element.item()


for _method in (Watcher._on_code, Watcher._on_native):
    eager.hide_from_dynamo(_method.__code__)
