"""The backward passes that have been seen after one recorded forward, and their plan."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from kiln import _native
from kiln._base import locks, places
from kiln._base.errors import Complaint, Refusal
from kiln._guards.state import State
from kiln._guards.variation import Opened
from kiln._recording.backward import BackwardRecording, Pattern
from kiln._recording.recording import Recording
from kiln._recording.watcher import Watcher
from kiln._replay.plan import Plan, Planner, Transcript

# A region's first backward may come after many more calls, as in a recurrent network.
_MOST_CALLS_WAITING = 256
_MOST_PASSES, _MOST_REFUSED_PASSES = 8, 2


class Compiled(NamedTuple):
    plan: Plan
    # For each of its backward programs, what its Python code read, if any ran.
    guards: list[_native.Guards | None]


class Passes:
    def __init__(self, planner: Planner, recording: Recording) -> None:
        self.guards = recording.seal()
        self.subject, self.interface = recording.subject, recording.analysis.interface
        self.forward = Transcript(recording.tape)
        self.compiled: Compiled | None = None
        # Set if the calls cannot be replayed after all.
        self.complaint: Complaint | None = None
        # Set if only eager can give their gradients.
        self.is_eager = False
        self.awaited: weakref.WeakSet[BackwardRecording] = weakref.WeakSet()
        self._planner = planner
        self._known: list[tuple[Transcript, _native.Guards | None]] = []
        self._recorded_calls = self._calls_waiting = self._refused_passes = 0
        self._lock = locks.new_lock()

    def compile(self) -> Compiled:
        with self._lock:
            if self.compiled is None:
                transcripts = [transcript for transcript, _ in self._known] or [self.forward]
                plan = self._planner.plan(transcripts, len(self.interface.differentiable_outputs))
                self.compiled = Compiled(plan, [guards for _, guards in self._known])
            return self.compiled

    def hold_for(self, arguments: _native.Arguments) -> bool:
        """After the guards have passed them. It spares compiling for a call that lies outside."""
        transcripts = [self.forward, *(transcript for transcript, _ in self._known)]
        return all(own.domain.admit(arguments.open_values) is not None for own in transcripts)

    def is_waiting(self) -> bool:
        """For a backward, which is not worth waiting for once a result has been dropped unused."""
        if self._known or not self._recorded_calls:
            return False
        self._calls_waiting += 1
        is_expected = len(self.awaited) == self._recorded_calls
        return is_expected and self._calls_waiting <= _MOST_CALLS_WAITING

    def give_up(self, reason: str) -> None:
        """Leaves all later calls to eager."""
        line = places.line_of(self.subject.function)
        self._planner.journal.note_once("later calls run eagerly", reason, line)
        self.is_eager, self.compiled = True, None

    def refuse(self, complaint: Complaint) -> None:
        self.complaint, self.compiled = complaint, None

    def learn_from(self, recording: Recording, is_forward_as_before: Callable[[], bool]) -> None:
        """Adds the pass that the recording will see."""
        backward, tape = recording.backward, recording.tape
        assert backward is not None
        self.awaited.add(backward)
        self._recorded_calls += 1
        types, arguments, reads = self.subject.types, recording.arguments, recording.state.reads
        given, stand_ins = recording.given_now, recording.stand_ins
        opened = recording.opened if stand_ins else None

        # A checkpoint asks again for identities that each replay of the forward has checked.
        checked = {(fact, was) for fact, _, was in self.interface.facts if fact is id}
        is_unchanged = False

        def begin() -> None:
            """Later, stand-ins are in the state, and would pass for changes."""
            nonlocal is_unchanged
            is_unchanged = is_forward_as_before()

        def state() -> State:
            if not is_unchanged:
                tape.refuse(Refusal("Python state changes between its forward and backward passes"))
            return State(types, arguments, given, reads.copy(), lambda tensor: None, stand_ins)

        def finish(pattern: Pattern | None, targets: list[int]) -> None:
            guards = _finish_watching(watcher, opened, checked) if pattern else None
            with self._lock:
                self._recorded_calls -= 1
                if alive := reference():
                    self.awaited.discard(alive)
                    alive.on_finish = lambda pattern, targets: None
                    alive.on_begin = alive.on_node = lambda: None
                self._add(Transcript(tape, pattern, targets), guards, tape.refusal)

        def has_ended() -> bool:
            alive = reference()
            return alive is None or alive.is_over()

        watcher = Watcher(tape, state, has_ended)
        stop = watcher.observer.stop
        reference = weakref.ref(backward, lambda _: stop())
        backward.on_finish = finish
        if not self.subject.is_guarded_by_caller:
            backward.on_begin, backward.on_node = begin, watcher.watch_node

    def _add(
        self, transcript: Transcript, guards: _native.Guards | None, complaint: Complaint | None
    ) -> None:
        pattern = transcript.pattern
        if complaint:
            # Unlike a forward call, a backward pass cannot be shielded from finalizers.
            self._refused_passes += 1
            self._planner.journal.note("a backward pass is not kept", *complaint[:2])
            if self._refused_passes >= _MOST_REFUSED_PASSES:
                self.refuse(complaint)
        elif pattern is None:
            self.give_up("its backward pass is differentiated again")
        elif any(
            known.pattern and known.pattern.serves(pattern) and _are_alike(own, guards)
            for known, own in self._known
        ):
            return
        elif len(self._known) == _MOST_PASSES:
            self.give_up("its backward passes keep changing")
        else:
            self._known, self.compiled = [*self._known, (transcript, guards)], None


def _are_alike(known: _native.Guards | None, new: _native.Guards | None) -> bool:
    return known is None or new is None or known.expects_as(new)


def _finish_watching(
    watcher: Watcher, opened: Opened | None, checked: set[tuple[Callable[..., object], int]]
) -> _native.Guards | None:
    """What the Python code of a backward pass reads must be guarded too."""
    watcher.finish()
    if watcher.reader is None:
        return None
    state = watcher.reader.state
    watcher.reader.outsiders.take_new_entries()
    if changes := state.changes():
        watcher.tape.refuse(Refusal(f"its backward pass changes {places.spell(changes[0].path)}"))
    elif state.facts.keys() - checked:
        watcher.tape.refuse(Refusal("its backward pass reads a tensor's identity or history"))
    elif state.bypassed():
        watcher.tape.refuse(Refusal("its backward pass reads a tensor whose size varies"))
    guards = state.guards([], opened)
    guards.let_go()
    return guards
