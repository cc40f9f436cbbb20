"""One way that a call can go: its guards, its programs, and what replaying it involves."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from kiln import _native
from kiln._autograd import differentiable
from kiln._base import places
from kiln._base.errors import KilnError, Refusal
from kiln._guards.state import State
from kiln._private import eager
from kiln._programs.compiler import ProgramCompiler
from kiln._recording import draws, tensors
from kiln._recording.recording import Recording, Subject
from kiln._recording.region import BackwardRecording, Pattern
from kiln._recording.tape import Complaint, Tape
from kiln._recording.watcher import Watcher
from kiln._replay.plan import Plan, Take


class Outcome:
    """Of a call that a variant did not serve."""


MISSED = Outcome()  # it goes another way
WAITING = Outcome()  # no backward has been seen yet
EAGER = Outcome()  # only eager can give its result, or its error

# A region's first backward may come after many more calls, as in a recurrent network.
_MOST_CALLS_WAITING = 256
_MOST_PASSES, _MOST_REFUSED_PASSES = 4, 2


class Variant:
    def __init__(
        self, subject: Subject, compiler: ProgramCompiler, recording: Recording, state: State
    ) -> None:
        self.subject, self.state, self.guards = subject, state, state.guards
        self.interface = interface = recording.interface
        self.forward = Take(recording.tape)
        self.hits = 0
        # Set if its backward cannot be replayed.
        self.complaint: Complaint | None = None
        self.is_eager = False
        self.plan: Plan | None = None
        self.recordings: weakref.WeakSet[BackwardRecording] = weakref.WeakSet()
        self._compiler = compiler
        self._missed_step = -1
        self._passes: list[Take] = []
        self._recorded_calls = self._calls_waiting = self._refused_passes = 0
        self._lock = threading.RLock()
        self._has_conditions = bool(
            interface.grad_owners or interface.groups or interface.depends_on_offsets
        )

    def compile(self, like: Sequence["Variant"] = ()) -> Plan:
        """`like` have the same forward, so a plan of theirs with no backward would do."""
        with self._lock:
            plan = self.plan or next(
                (v.plan for v in like if v.plan and not v.plan.backwards), None
            )
            if plan is None:
                takes = self._passes or [self.forward]
                plan = Plan(self._compiler, takes, len(self.interface.differentiable_outputs))
            self._has_conditions |= plan.reaches_outside
            self.plan, self._missed_step = plan, -1
            return plan

    def run(self, picked: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        interface, plan = self.interface, self.plan
        if plan is None:
            if self.is_eager:
                return EAGER
            if self.complaint or self._is_waiting():
                return MISSED if self.complaint else WAITING
            plan = self.compile()
        if self._has_conditions and not self._meets_conditions(plan, picked):
            return MISSED
        arguments = plan.forward.arguments(picked)
        for k, count, distance in plan.spans:
            whole = arguments[k].detach()
            arguments[k] = whole.as_strided((count,), (1,), whole.storage_offset() + distance)
        if plan.written and self.subject.types.overlaps(arguments, plan.written_arguments):
            return MISSED
        generators = draws.Snapshot(interface.generators) if interface.generators else None
        if not interface.differentiable_outputs:
            outputs = self.run_forward(plan, arguments, picked, generators)
        else:
            outputs = differentiable.run(self, plan, arguments, picked, generators, args, kwargs)
        if type(outputs) is Outcome:
            return outputs
        self.hits += 1
        if interface.results.is_one_output:
            return outputs[0]
        result = interface.results.build(outputs, picked)
        if not interface.assigned:
            return result
        for k, grad in zip(interface.assigned, result[1], strict=True):
            picked[k].grad = grad
        return result[0]

    def run_forward(
        self, plan: Plan, arguments: list[Any], picked: list[Any], generators: draws.Snapshot | None
    ) -> Any:
        """The outputs and the saved values, or an Outcome."""
        interface = self.interface
        try:
            outputs = plan.forward.run(arguments)
        except (RuntimeError, IndexError):
            # The function itself may be ready to catch this.
            if interface.effect or plan.written or self.subject.is_guarded_by_caller:
                raise
            outputs = EAGER
        if type(outputs) is not list:
            if generators:
                generators.restore()
            return outputs if outputs is EAGER else self._missed_at(plan, outputs)
        if interface.new_versions:
            eager.increment_versions([picked[k] for k in interface.new_versions])
        for k in range(interface.results.output_count):
            if eager.base_of(outputs[k]) is not None:
                outputs[k] = outputs[k].detach()
        return outputs

    def line_of_miss(self) -> str:
        """Of the check that last failed, if one has."""
        if self.plan is None or self._missed_step < 0:
            return ""
        sites = self.plan.forward.program.notes()[self._missed_step][0]
        return str(self.plan.site_table[sites[0]].place._replace(module="")) if sites else ""

    def _missed_at(self, plan: Plan, step: int) -> Outcome:
        self._missed_step = step
        names = [name for name, _ in plan.forward.program.steps()[: step + 1]]
        if self.interface.effect in names[:-1]:
            self.complaint = Complaint(
                f"the sizes that {names[-1]} returns depend on data", "after a custom op"
            )
            self.plan = None
            raise KilnError(
                f"{names[-1]} returned other sizes than when kiln.compile recorded it, and "
                f"{self.interface.effect} has run already, so this call cannot start again. "
                "Later calls go to torch.compile."
            )
        return MISSED

    def _is_waiting(self) -> bool:
        """For a backward, which is not worth waiting for once a result has been dropped unused."""
        if self._passes or not self.interface.differentiable_outputs:
            return False
        self._calls_waiting += 1
        is_expected = len(self.recordings) == self._recorded_calls
        return is_expected and self._calls_waiting <= _MOST_CALLS_WAITING

    def _meets_conditions(self, plan: Plan, picked: list[Any]) -> bool:
        """Also puts in `picked` the inputs that are some tensor's `.grad`."""
        interface = self.interface
        if owners := [picked[k] for k in interface.grad_owners]:
            grads = [owner.grad if owner.is_leaf else None for owner in owners]
            if tensors.describe_grads(self.subject.types, owners, grads) != interface.grads:
                return False
            for k in interface.grad_inputs:
                picked[k] = picked[k].grad
        if (interface.depends_on_offsets or plan.reaches_outside) and any(
            x.storage_offset() != offset
            for x, offset in zip(picked, interface.offsets, strict=False)
        ):
            return False
        return tensors.sharing(picked, interface.groups) == interface.sharing

    def learn_from(self, backward: BackwardRecording, roots: list[Any]) -> None:
        """Adds the pass that the recording will see."""
        self.recordings.add(backward)
        self._recorded_calls += 1
        tape = backward.tape
        states: list[State] = []

        def state() -> State:
            if not states:
                states.append(
                    self.subject.state(roots, lambda tensor: None, self.state, self.state.ignored)
                )
            return states[0]

        def finish(pattern: Pattern | None, gradients: list[int]) -> None:
            watcher.stop()
            if pattern and states and not tape.refusal:
                self._add_state(states[0], watcher, tape, roots)
            with self._lock:
                self._recorded_calls -= 1
                self.recordings.discard(recording())  # type: ignore[arg-type]
                self._add_pass(Take(tape, pattern, gradients), tape.refusal)

        def has_ended() -> bool:
            alive = recording()
            return alive is None or alive.has_ended()

        recording, watcher = weakref.ref(backward), Watcher(tape, state, has_ended)
        backward.on_finish = finish
        if not self.subject.is_guarded_by_caller:
            backward.on_node = watcher.start

    def _add_state(self, state: State, watcher: Watcher, tape: Tape, roots: list[Any]) -> None:
        """What the Python code of a backward pass reads must be guarded too."""
        watcher.check_hidden_state(state)
        state.finish()
        if (path := state.guards.compare(roots)) is not None:
            tape.refuse(Refusal(f"its backward pass changes {places.spell(path)}"))
        elif state.names & state.ignored or not self.guards.extend_from(state.guards):
            tape.refuse(Refusal("Python state changes between its forward and backward passes"))
        else:
            self.state.watched, self.state.names = state.watched, state.names

    def _add_pass(self, take: Take, complaint: Complaint | None) -> None:
        known: Sequence[Pattern | None] = [other.pattern for other in self._passes]
        if complaint:
            # Unlike a forward call, a backward pass cannot be shielded from finalizers.
            self._refused_passes += 1
            self._compiler.journal.note("a backward pass is not kept", *complaint[:2])
            if self._refused_passes < _MOST_REFUSED_PASSES:
                return
            self.complaint = complaint
        elif take.pattern is None or len(known) == _MOST_PASSES:
            self.is_eager = True
        elif any(pattern and pattern.serves(take.pattern) for pattern in known):
            return
        else:
            self._passes = [*self._passes, take]
        self.plan = None

    def give_up(self) -> None:
        """Leaves all later calls to eager."""
        self.is_eager, self.plan = True, None

    def arguments_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _native.Arguments:
        return _native.Arguments(self.subject.types, args, kwargs)
