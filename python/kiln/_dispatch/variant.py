"""One way that a call can go: its guards, its programs, and what replaying it involves."""

import functools
import threading
from typing import Any

from kiln import _native
from kiln._autograd import nodes
from kiln._autograd.call import Call, is_state_as_before
from kiln._autograd.passes import Compiled, CompileFunction, Passes
from kiln._base import places, stats
from kiln._base.errors import Complaint, KilnError, Refusal
from kiln._private import eager
from kiln._private.natives import without_overrides
from kiln._recording import draws, effects
from kiln._recording.recording import Recording
from kiln._replay import forward
from kiln._replay.plan import Planner


class Outcome:
    """Of a call that a variant did not serve."""


MISSED = Outcome()  # it goes another way
WAITING = Outcome()  # no backward has been seen yet
EAGER = Outcome()  # only eager can give its gradients
# A check that fails after a custom op costs a whole eager call.
_HITS_PER_LATE_MISS = 4


class Variant:
    def __init__(
        self, planner: Planner, recording: Recording, compile_function: CompileFunction
    ) -> None:
        self.subject, self.interface = recording.subject, recording.analysis.interface
        self.users_code = recording.state.reads.users_code
        self.passes = Passes(planner, recording, compile_function)
        self.guards = self.passes.guards
        self.line_of_pin = recording.tape.line_of_pin
        self.hits = self._late_misses = 0
        self._line_of_miss = ""
        interface = self.interface
        self._has_conditions = bool(
            interface.grad_owners
            or interface.groups
            or interface.depends_on_offsets
            or interface.facts
        )

    def await_backward(self, recording: Recording) -> None:
        """Unless the state has changed since these guards were made."""
        if self.interface.writes:
            return self.passes.learn_from(recording, lambda: False)
        if self.guards.check(recording.arguments) is None:
            return None
        snapshots = self._snapshots(recording.arguments.state, *recording.given)
        is_as_before = functools.partial(is_state_as_before, snapshots, threading.get_ident())
        return self.passes.learn_from(recording, is_as_before)

    def _snapshots(self, state: Any, args: Any, kwargs: dict[str, Any]) -> list[_native.Snapshot]:
        if not self.interface.has_mutable_arguments:
            return [state]
        return [state, _native.Snapshot(self.subject.types, (args, *kwargs.values()))]

    def prepare(self) -> Compiled | Outcome:
        passes = self.passes
        if passes.is_eager or passes.complaint:
            return EAGER if passes.is_eager else MISSED
        if passes.is_waiting():
            return WAITING
        try:
            return passes.compile()
        except Refusal as refusal:
            passes.refuse(Complaint(str(refusal), places.current_line()))
            return MISSED

    def run(
        self,
        compiled: Compiled,
        picked: list[Any],
        arguments: _native.Arguments | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The result, or MISSED. `arguments` is None if the caller has guarded them itself."""
        if self.interface.has_subclasses:
            with without_overrides():
                result = self._replay(compiled, picked, arguments, args, kwargs)
        else:
            result = self._replay(compiled, picked, arguments, args, kwargs)
        is_unserved = type(result) is forward.Unserved
        return self._serve_eagerly(compiled, result, args, kwargs) if is_unserved else result

    def _replay(
        self,
        compiled: Compiled,
        picked: list[Any],
        arguments: _native.Arguments | None,
        args: Any,
        kwargs: Any,
    ) -> Any:
        interface, plan, subject = self.interface, compiled.plan, self.subject
        if (self._has_conditions or plan.reaches_outside) and not forward.meets_conditions(
            plan, interface, subject.types, picked
        ):
            return MISSED
        numbers = (
            plan.domain.admit(arguments.open_values) if arguments and interface.is_symbolic else []
        )
        if numbers is None:
            return MISSED
        given = forward.arguments_for(plan, interface, picked, numbers)
        if plan.written and subject.types.overlaps(given, plan.written_arguments):
            return MISSED
        generators = draws.Snapshot(interface.generators) if interface.generators else None
        log = forward.new_log(interface) if interface.effect else None
        call = None
        if interface.differentiable_outputs:
            snapshots = self._snapshots(arguments.state, args, kwargs) if arguments else []
            kept = (*plan.overwritten, *interface.unsaved_arguments)
            olds = {k: picked[k].detach().clone() for k in kept}
            call = Call(
                self.passes,
                compiled,
                picked,
                arguments,
                args,
                kwargs,
                snapshots,
                generators,
                log,
                olds,
            )
        outputs = forward.run(
            plan, interface, given, picked, generators, log, subject.is_guarded_by_caller
        )
        if isinstance(outputs, forward.Unserved):
            return outputs
        if call:
            nodes.connect(call, outputs)
            self.passes.note_buckets()
        self.hits += 1
        if interface.results.is_one_output:
            return outputs[0]
        return interface.finish(outputs, picked)

    def line_of_miss(self) -> str:
        """Of the check that last failed, if one has."""
        return self._line_of_miss

    def _serve_eagerly(
        self, compiled: Compiled, unserved: forward.Unserved, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        step, log = unserved
        if step is not None:
            program, site_table = compiled.plan.forward.program, compiled.plan.site_table
            sites = program.notes()[step][0]
            self._line_of_miss = (
                str(site_table[sites[0]].place._replace(module="")) if sites else ""
            )
            if not log or (log.is_whole and not log.outcomes):
                return MISSED
            # Another variant would run the custom ops once more.
            name = program.steps()[step][0]
            self._late_misses += 1
            if self._late_misses * _HITS_PER_LATE_MISS > self.hits or not log.is_whole:
                reason = f"what {name} gives keeps changing after {self.interface.effect} has run"
                self.passes.refuse(Complaint(reason, self._line_of_miss))
            if not log.is_whole:
                raise KilnError(
                    f"{name} returned other sizes than when kiln.compile recorded it, and "
                    f"{self.interface.effect} has run already, so this call cannot start again. "
                    "Later calls are not replayed."
                )
        stats.count("eager_runs")
        modes = [eager.entering(effects.Repeater(log))] if log else []
        return _native.call_within(modes, self.subject.function, args, kwargs)
