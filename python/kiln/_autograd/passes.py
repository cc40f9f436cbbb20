"""The backward passes that have been seen after one recorded forward, and their plan."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from kiln import _native
from kiln._autograd.derivative_function import Derivative
from kiln._autograd.pass_guards import PassWatcher
from kiln._base import locks, places
from kiln._base.errors import Complaint
from kiln._private import distributed
from kiln._recording.backward import WATCHED_TWICE, BackwardRecording, Pattern
from kiln._recording.recording import Recording
from kiln._recording.wrappers import Gradients
from kiln._replay.plan import Plan, Planner, Transcript

# A region's first backward may come after many more calls, as in a recurrent network.
_MOST_CALLS_WAITING = 256
_MOST_PASSES, _MOST_REFUSED_PASSES = 8, 2


class Compiled(NamedTuple):
    plan: Plan
    # For each of its backward programs, what its Python code read, if any ran.
    guards: list[_native.Guards | None]
    # The differentiable inputs, by the stage of the backward pass that gives their gradients.
    stages: list[list[int]]


# It compiles a function that belongs to these passes, and leaves them to eager if it cannot.
CompileFunction = Callable[["Passes", Callable[..., Any]], Callable[..., Any]]


class Passes:
    def __init__(
        self, planner: Planner, recording: Recording, compile_function: CompileFunction
    ) -> None:
        self.guards = recording.seal()
        self.subject, self.interface = recording.subject, recording.analysis.interface
        self.forward = Transcript(recording.tape)
        self.compiled: Compiled | None = None
        # Set if the calls cannot be replayed after all.
        self.complaint: Complaint | None = None
        # Set if only eager can give their gradients.
        self.is_eager = False
        self.awaited: weakref.WeakSet[BackwardRecording] = weakref.WeakSet()
        # Set once one call has had passes that autograd's own saving could not serve.
        # A derivative's may be served after its own node has run.
        self.has_many_passes = isinstance(self.subject.function, Derivative)
        # The compiled functions that serve passes under create_graph=True, by their kind.
        self.derivatives: dict[Any, Callable[..., Any]] = {}
        self.planner, self._compile_function = planner, compile_function
        self._bucket_bytes = 0
        self.note_buckets()
        self._known: list[tuple[Transcript, _native.Guards | None]] = []
        self._recorded_calls = self._calls_waiting = self._refused_passes = 0
        self._has_seen_pass = False
        self._lock = locks.new_lock()

    def compile(self) -> Compiled:
        with self._lock:
            if self.compiled is None:
                transcripts = [transcript for transcript, _ in self._known] or [self.forward]
                count, inputs = self.interface.tangent_count, self.interface.differentiable_inputs
                plan = self.planner.plan(transcripts, count, self._bucket_bytes)
                all_guards = [guards for _, guards in self._known]
                self.compiled = Compiled(plan, all_guards, plan.inputs_by_stage(len(inputs)))
            return self.compiled

    def note_buckets(self) -> None:
        """Has the backward cut into stages, if the call is made by DistributedDataParallel."""
        # Dynamo cuts its graphs at the buckets itself.
        may_cut = self.interface.differentiable_outputs and not self.subject.is_guarded_by_caller
        if not self._bucket_bytes and may_cut and (size := distributed.bucket_bytes()):
            self._bucket_bytes, self.compiled = size, None

    def add_derivative(self, kind: Any, function: Callable[..., Any]) -> None:
        if len(self.derivatives) == _MOST_PASSES:
            self.give_up("its backward passes keep changing")
        self.derivatives[kind] = self._compile_function(self, function)

    def hold_for(self, arguments: _native.Arguments) -> bool:
        """After the guards have passed them. It spares compiling for a call that lies outside."""
        transcripts = [self.forward, *(transcript for transcript, _ in self._known)]
        return all(own.domain.admit(arguments.open_values) is not None for own in transcripts)

    def is_waiting(self) -> bool:
        """For a backward, which is not worth waiting for once a result has been dropped unused."""
        if self._has_seen_pass or not self._recorded_calls:
            return False
        self._calls_waiting += 1
        is_expected = len(self.awaited) == self._recorded_calls
        return is_expected and self._calls_waiting <= _MOST_CALLS_WAITING

    def give_up(self, reason: str) -> None:
        """Leaves all later calls to eager."""
        line = places.line_of(self.subject.function)
        self.planner.journal.note_once("later calls run eagerly", reason, line)
        self.is_eager, self.compiled = True, None

    def refuse(self, complaint: Complaint) -> None:
        self.complaint, self.compiled = complaint, None

    def learn_from(self, recording: Recording, is_forward_as_before: Callable[[], bool]) -> None:
        """Adds the pass that the recording will see."""
        backward, tape = recording.backward, recording.tape
        assert backward is not None
        self.awaited.add(backward)
        self._recorded_calls += 1
        watcher = PassWatcher(recording, backward, self.interface, is_forward_as_before)

        def finish(pattern: Pattern | None, targets: Gradients) -> None:
            guards = watcher.finish() if pattern else None
            with self._lock:
                self._recorded_calls -= 1
                if alive := watcher.backward():
                    self.awaited.discard(alive)
                    alive.on_finish = lambda *_: None
                    alive.on_begin = alive.on_node = lambda: None
                self._add(Transcript(tape, pattern, targets), guards, tape.refusal)

        backward.on_finish = finish
        backward.on_watched_twice = functools.partial(self.give_up, WATCHED_TWICE)

    def _add(
        self, transcript: Transcript, guards: _native.Guards | None, complaint: Complaint | None
    ) -> None:
        pattern = transcript.pattern
        self._has_seen_pass |= not complaint
        if complaint:
            # Unlike a forward call, a backward pass cannot be shielded from finalizers.
            self._refused_passes += 1
            self.planner.journal.note("a backward pass is not kept", *complaint[:2])
            if self._refused_passes >= _MOST_REFUSED_PASSES:
                self.refuse(complaint)
        elif pattern is None or any(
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
