"""Sees which code and which native functions a call runs, and holds each to the closed world."""

import functools
import re
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Refusal
from kiln._guards import natives, reflection
from kiln._guards.natives import Effect
from kiln._guards.reader import CodeReader
from kiln._guards.settings import is_capturing
from kiln._guards.state import State
from kiln._private import eager
from kiln._private.natives import is_op_lookup, only_keeps_rules
from kiln._recording import values
from kiln._recording.tape import Tape

_Observer = _native.Observer
_WARNING_MODULES = ("warnings", "_py_warnings")
# It makes such as `Optional[int]`, and its caches hold half of the process's classes.
_MAKES_TYPE_HINTS = "_tp_cache.<locals>.decorator.<locals>.inner"
# Kiln's code that only passes a call on, and the one piece that is read like the user's.
_PASSES_ON = tuple(
    places.KILN + file
    for file in (
        "_autograd/derivative_function.py",
        "_dispatch/function.py",
        "_compile/methods.py",
        "_private/flex.py",
        "_symbolic/control_flow.py",
        "_symbolic/flex_attention.py",
        "_symbolic/logs.py",
        "_symbolic/rewrites.py",
        "_symbolic/shadows.py",
    )
)
_READS_STATE = places.KILN + "_compile/late_binding.py"
_STAND_INS_CAUSE = (AssertionError, RuntimeError, TypeError, ValueError)
_NAMES_A_STAND_IN = re.compile(r"[Ss]ym|JSON|\b(Int|Float|Log)\b")


def _probe() -> None:
    pass


def _is_internal_affair(function: Any, frame: FrameType) -> bool:
    """The locks of PyTorch and of `cached_property` protect their own tables, and the tape follows
    the generators that checkpointing rewinds."""
    if function.__name__ == "set_state":
        return places.is_in_checkpointing()
    file = frame.f_code.co_filename
    is_lock = natives.name_of(function).startswith("_thread.") and natives.is_method(function)
    return is_lock and (places.is_pytorchs(file) or file == functools.__file__)


class Watcher:
    """Only what runs under the tape's dispatch mode counts. `state` is called when first needed."""

    def __init__(
        self, tape: Tape, state: Callable[[], State], has_ended: Callable[[], bool]
    ) -> None:
        self.tape, self._make_state, self._has_ended = tape, state, has_ended
        self.observer = _Observer(self._on_code, self._on_native, tape.shells and self._on_error)
        # The first error that a stand-in may have caused, even if the call has caught it.
        self.suspect_error = ""
        self.reader: CodeReader | None = None
        self.runs_backward = self.shows_warnings = False
        self._interceptor: values.Interceptor | None = None
        self._took_for_ended = False

    def watch_node(self) -> None:
        """Before each node of a backward pass. One that goes unseen would go unguarded."""
        if self._took_for_ended:
            self.tape.refuse(Refusal("a finalizer runs in its backward pass"), may_pass=True)
        self.observer.start()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Once the observer has started."""
        self._check_in_place()
        result = function(*args, **kwargs)
        self._check_in_place()
        return result

    def _check_in_place(self) -> None:
        if not self.observer.sees(_probe):
            reason = "a debugger or a profiler keeps Kiln from seeing its code"
            self.tape.refuse(Refusal(reason), may_pass=True)

    def finish(self) -> None:
        """Judges what could be used without an event."""
        self.observer.stop()
        interceptor, self._interceptor = self._interceptor, None
        try:
            if interceptor and not interceptor.is_done:
                raise Refusal("an op reads a tensor's values out of Kiln's sight")
            if self.reader:
                self.reader.doubts.judge()
                self.reader.outsiders.judge_all()
                self.reader.state.answer_questions()
        except Refusal as refusal:
            self.tape.refuse(refusal)
        if self.reader and not self.tape.refusal and self.reader.set_aside.may_be_read():
            # The next recording looks into them, and can say what is wrong with them.
            self.reader.state.types.set_aside.clear()
            self.tape.refuse(Refusal("it reads a native object in its arguments"), may_pass=True)

    def _is_looking(self) -> bool:
        if self._has_ended():
            self._took_for_ended = True
            self.observer.stop()
            return False
        return eager.mode_count() > 0

    def _reading(self) -> CodeReader:
        if self.reader is None:
            self.reader = CodeReader(self._make_state())
        return self.reader

    def _on_code(self, frame: FrameType) -> int:
        code = frame.f_code
        file = code.co_filename
        # Autograd drops a node's scope between two nodes, where the pass would seem to have ended.
        if code.co_name == "__del__" and file.startswith(places.KILN):
            return _Observer.MUTED
        is_looking = self._is_looking()
        if file in _PASSES_ON or code is Watcher.call.__code__:
            return _Observer.KNOWN
        if file.startswith((places.KILN, "<frozen importlib")) and file != _READS_STATE:
            return _Observer.MUTED
        if code.co_qualname == _MAKES_TYPE_HINTS or only_keeps_rules(code):
            return _Observer.MUTED
        if not is_looking:
            return _Observer.ASK_AGAIN
        if eager.enters_dynamo(code):
            self.tape.refuse(Refusal("it calls a function that torch.compile has compiled"))
        if is_op_lookup(file):
            return _Observer.KNOWN
        self.runs_backward |= code is torch.autograd.backward.__code__
        try:
            with self.tape.paused():
                if frame.f_globals.get("__name__") in _WARNING_MODULES:
                    return self._on_warnings_code(frame)
                if eager.is_dynamos(code) and code.co_name in ("__enter__", "__exit__"):
                    return _Observer.MUTED  # It changes Dynamo's own settings for a while.
                if eager.is_dynamos(code):
                    self._reading().state.read_names(eager.links_to_wrapped(code))
                    self._reading().meet_new_objects()
                    return _Observer.KNOWN
                if self.tape.has_subclass_ops:
                    self._reading().state.read_names(["__torch_dispatch__"])
                is_repeated = self._reading().enter(frame)
                self._note_setters()
        except Refusal as refusal:
            self.tape.refuse(refusal)
            return _Observer.KNOWN
        return _Observer.ASK_AGAIN if is_repeated else _Observer.KNOWN

    def _on_error(self, frame: FrameType, error: Any) -> None:
        file = frame.f_code.co_filename
        if isinstance(error, _STAND_INS_CAUSE) and places.is_the_users(file):
            text = BaseException.__str__(error).partition("\n")[0]
            # Libraries catch such errors all the time, in their own probes.
            if not places.is_installed(file) or _NAMES_A_STAND_IN.search(text):
                self.suspect_error = self.suspect_error or text or type(error).__name__

    def _note_setters(self) -> None:
        if self._reading().outsiders.reaches_setters:
            self.tape.settings.touch(is_unseen=True)

    def _on_warnings_code(self, frame: FrameType) -> int:
        """A warning that the filters suppress stays suppressed while they are the same."""
        self._reading().state.watch_entry(vars(warnings), "filters", True)
        if frame.f_code.co_name == "_showwarnmsg":
            self.shows_warnings = True
            self.tape.refuse(Refusal("it gives a warning"), may_pass=True)
        # The wrapper that marks something as deprecated goes on to call it.
        is_wrapper = frame.f_code.co_qualname.startswith("deprecated.")
        if is_wrapper:
            self._reading().enter(frame)
        return _Observer.KNOWN if is_wrapper else _Observer.MUTED

    def _on_native(self, frame: FrameType, function: Any) -> int:
        code = frame.f_code
        if not self._is_looking():
            return _Observer.ASK_AGAIN
        if code.co_filename.startswith(places.KILN) or eager.is_dynamos(code):
            return _Observer.KNOWN_HERE
        effect = natives.effect_of(function)
        if is_op_lookup(code.co_filename) and effect is not Effect.READS_VALUES:
            return _Observer.KNOWN_HERE
        try:
            return self._take_effect(effect, function, frame)
        except Refusal as refusal:
            self.tape.refuse(refusal)
            return _Observer.ASK_AGAIN

    def _take_effect(self, effect: Effect, function: Any, frame: FrameType) -> int:
        name = function.__name__
        if effect is Effect.NONE:
            self.tape.depends_on_offsets |= name == "storage_offset"
            return _Observer.KNOWN_METHOD if natives.is_method(function) else _Observer.KNOWN
        if effect is Effect.ANSWERS:
            # Without a driver, that one raises.
            is_about_capture = name == "_cuda_isCurrentStreamCapturing"
            self._reading().state.ask_again(is_capturing if is_about_capture else function)
            return _Observer.KNOWN
        if effect is Effect.WARNS:
            self._reading().state.watch_entry(vars(warnings), "filters", True)
            return _Observer.KNOWN
        if effect is Effect.REFLECTS:
            with self.tape.paused():
                is_same_each_time = reflection.note_call(self._reading().state, function, frame)
                self._reading().meet_new_objects()
                self._note_setters()
            return _Observer.KNOWN_HERE if is_same_each_time else _Observer.ASK_AGAIN
        if effect is Effect.TOUCHES_SETTINGS:
            self.tape.settings.touch()
        elif effect is Effect.READS_VALUES and name == "tolist":
            if not self.tape.refusal:
                values.read_visibly(function.__self__)
        elif effect is Effect.READS_VALUES:
            if self._interceptor is None or self._interceptor.is_done:
                self._interceptor = values.Interceptor(self.observer, frame, name)
        elif not _is_internal_affair(function, frame):
            raise Refusal(f"it calls {natives.name_of(function)}")
        return _Observer.ASK_AGAIN


for _method in (Watcher._on_code, Watcher._on_native, Watcher._on_error):
    eager.hide_from_dynamo(_method.__code__)
