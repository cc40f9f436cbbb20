"""Guards what the Python code of a backward pass reads, as a custom Function's does."""

import weakref
from collections.abc import Callable

from kiln import _native
from kiln._base import places
from kiln._base.errors import Refusal
from kiln._guards.state import State
from kiln._recording.backward import BackwardRecording
from kiln._recording.interface import Interface
from kiln._recording.recording import Recording
from kiln._recording.watcher import Watcher


class _StateAfterForward:
    """Makes the state that a backward pass starts from, when its first Python code runs."""

    def __init__(self, recording: Recording, is_forward_as_before: Callable[[], bool]) -> None:
        self._tape, self._types = recording.tape, recording.subject.types
        self._arguments, self._given = recording.arguments, recording.given_now
        self._reads, self._stand_ins = recording.state.reads, recording.stand_ins
        self._is_forward_as_before, self._is_unchanged = is_forward_as_before, False

    def begin(self) -> None:
        """Later, stand-ins are in the state, and would pass for changes."""
        self._is_unchanged = self._is_forward_as_before()

    def __call__(self) -> State:
        if not self._is_unchanged:
            reason = "Python state changes between its forward and backward passes"
            self._tape.refuse(Refusal(reason))
        given = self._types, self._arguments, self._given, self._reads.copy()
        return State(*given, lambda tensor: None, self._stand_ins)


class PassWatcher:
    """It keeps neither the recording nor its autograd graph alive, and is in no cycle."""

    def __init__(
        self,
        recording: Recording,
        backward: BackwardRecording,
        interface: Interface,
        is_forward_as_before: Callable[[], bool],
    ) -> None:
        def has_ended() -> bool:
            own = alive()
            return own is None or own.is_over()

        self._tape = recording.tape
        self._opened = recording.opened if recording.stand_ins else None
        # A checkpoint asks again for identities that each replay of the forward has checked.
        self._checked = {(fact, was) for fact, _, was in interface.facts if fact is id}
        state = _StateAfterForward(recording, is_forward_as_before)
        self._watcher = Watcher(self._tape, state, has_ended)
        stop = self._watcher.observer.stop
        alive = self.backward = weakref.ref(backward, lambda _: stop())
        if not recording.subject.is_guarded_by_caller:
            backward.on_begin, backward.on_node = state.begin, self._watcher.watch_node

    def _refuse(self, reason: str) -> None:
        self._tape.refuse(Refusal(reason))

    def finish(self) -> _native.Guards | None:
        """It gives None if the pass ran no Python code."""
        self._watcher.finish()
        if (reader := self._watcher.reader) is None:
            return None
        state = reader.state
        reader.outsiders.take_new_entries()
        if changes := state.changes():
            self._refuse(f"its backward pass changes {places.spell(changes[0].path)}")
        elif state.facts.keys() - self._checked:
            self._refuse("its backward pass reads a tensor's identity or history")
        elif state.bypassed():
            self._refuse("its backward pass reads a tensor whose size varies")
        guards = state.guards([], self._opened)
        guards.let_go()
        return guards
