"""Decides, for each call, whether to replay it, record it, or serve it in some other way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kiln import _native
from kiln._autograd.passes import Passes
from kiln._base import locks, places, stats
from kiln._base.errors import Abandoned, CannotBuild, Complaint, Refusal
from kiln._dispatch import changes, checkpoints
from kiln._dispatch.family import (
    MOST_AWAITING_BACKWARD,
    MOST_FAMILIES,
    MOST_IDLE_FAMILIES,
    MOST_VARIANTS,
    Family,
)
from kiln._dispatch.remedies import OfDerivative, Remedies
from kiln._dispatch.variant import EAGER, MISSED, WAITING, Outcome, Variant
from kiln._guards import rules, settings
from kiln._guards.set_aside import set_aside_natives
from kiln._private import autograd, eager
from kiln._private.settings import is_transforming
from kiln._recording import effects, tensors
from kiln._recording.recording import Recording, Subject
from kiln._replay.plan import Planner, Transcript

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class CompiledFunction(rules.Wrapper):
    # Its `__dict__` is the user's.
    __slots__ = (
        "_described",
        "_families",
        "_is_static",
        "_latest_guards",
        "_planner",
        "_recording",
        "_remedies",
        "_subject",
        "_types",
        "_variants",
    )

    def __init__(
        self, subject: Subject, planner: Planner, remedies: Remedies, is_static: bool
    ) -> None:
        self._subject, self._types = subject, subject.types
        self._planner, self._remedies, self._is_static = planner, remedies, is_static
        # By the family of their arguments, the latest to serve first.
        self._variants: dict[int, list[Variant]] = {}
        self._families: dict[Any, Family] = {}
        self._latest_guards: _native.Guards | None = None
        # The arguments of the latest recording.
        self._described: dict[str, str] | None = None
        self._recording = locks.new_lock()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._subject.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or eager.mode_count():
            return self._subject.function(*args, **kwargs)
        try:
            if autograd.saved_tensor_hooks() is None:
                return self._dispatch(args, kwargs, None)
            if settings.has_foreign_hooks():
                return self._run_eagerly(args, kwargs, "it is called under saved-tensor hooks")
            return checkpoints.call(self, self._dispatch, args, kwargs)
        except CannotBuild as error:
            if not self._remedies.takes(error):
                raise
        return self._run_eagerly(args, kwargs)

    def _dispatch(self, args: _Args, kwargs: _Kwargs, route: checkpoints.Route | None) -> Any:
        """Under checkpointing, it tells `route` how to make the call again."""
        try:
            arguments = _native.Arguments(self._types, args, kwargs)
            variants: Sequence[Variant] = self._variants.get(arguments.family, ())
            waiting = []
            for variant in variants:
                if (picked := variant.guards.check(arguments)) is None:
                    continue
                compiled = variant.passes.compiled or self._prepare(variant, arguments)
                if compiled is EAGER or (route and not route.admits(variant, compiled)):
                    return self._run_eagerly(args, kwargs)
                if isinstance(compiled, Outcome):
                    waiting += [variant] * (compiled is WAITING)
                    continue
                result = variant.run(compiled, picked, arguments, args, kwargs)
                if result is not MISSED:
                    if variant is not variants[0]:
                        self._promote(arguments.family, variant)
                    return result
        except Refusal as refusal:
            complaint = Complaint(str(refusal), places.current_line())
            return self._remedies.choose(complaint, args)(*args, **kwargs)
        if route:
            route.reset()
        return self._serve_otherwise(arguments, waiting, args, kwargs, route)

    def _prepare(self, variant: Variant, arguments: _native.Arguments) -> Any:
        if not variant.passes.hold_for(arguments):
            return MISSED
        # No program can be loaded while the caller captures a CUDA graph.
        return (
            EAGER if self._remedies.cannot_build or settings.is_capturing() else variant.prepare()
        )

    def _variants_for(self, arguments: _native.Arguments) -> list[Variant]:
        """Those that differ only in what they need of the state, or of values."""
        return [v for v in self._variants.get(arguments.family, ()) if v.guards.admits(arguments)]

    def _promote(self, key: int, variant: Variant) -> None:
        others = [other for other in self._variants.get(key, ()) if other is not variant]
        self._variants[key] = [variant, *others][:MOST_VARIANTS]

    def _run_eagerly(self, args: _Args, kwargs: _Kwargs, reason: str = "") -> Any:
        if reason:
            self._remedies.note_eager(reason)
        stats.count("eager_runs")
        return self._subject.function(*args, **kwargs)

    def _serve_otherwise(
        self,
        arguments: _native.Arguments,
        waiting: list[Variant],
        args: _Args,
        kwargs: _Kwargs,
        route: checkpoints.Route | None,
    ) -> Any:
        if settings.is_interposed():
            if is_transforming():
                self._remedies.note_transform()
            reason = "it is called under a transform, a tracer, a mode or anomaly detection"
            return self._run_eagerly(args, kwargs, reason)
        # Guards that had been made earlier would rely on seeing those attributes.
        is_first = not (
            self._families or self._types.set_aside or self._subject.is_guarded_by_caller
        )
        if is_first and set_aside_natives(self._types, arguments):
            return self._dispatch(args, kwargs, route)
        kind = (arguments.family, settings.kind_of_call())
        family = self._families.get(kind) or Family(self._is_static)
        must_recur = kind not in self._families and self._idle_families() >= MOST_IDLE_FAMILIES
        if not family.is_settled and (complaint := self._objection(arguments, kind, family)):
            self._settle(family, arguments, complaint, args)
        if family.is_settled:
            function = self._remedies.chosen()
            if route:
                route.take(function)
            return function(*args, **kwargs)
        is_awaited = any(len(v.passes.awaited) >= MOST_AWAITING_BACKWARD for v in waiting)
        if is_awaited or must_recur or self._remedies.cannot_build or settings.is_capturing():
            return self._run_eagerly(args, kwargs)
        # Nothing can come between the test and the lock, since this thread has the GIL.
        if self._recording.locked():
            return self._run_eagerly(args, kwargs)
        turn = self._recording.acquire, self._recording.release
        given_on = arguments, family, waiting, args, kwargs, route
        return _native.call_within([turn], self._record, given_on, {})

    def _idle_families(self) -> int:
        return sum(
            not any(v.hits for v in self._variants.get(key, ())) for key, _ in self._families
        )

    def _objection(
        self, arguments: _native.Arguments, kind: Any, family: Family
    ) -> Complaint | None:
        """Why a call of this kind is not to be recorded."""
        if kind not in self._families and len(self._families) >= MOST_FAMILIES:
            reason = "the structure of its arguments keeps changing"
            return Complaint(reason, places.current_line())
        self._families[kind] = family
        given = [x for x in arguments.objects if issubclass(type(x), torch.Tensor)]
        if arguments.has_unusual_tensor and not all(map(tensors.can_be_argument, given)):
            reason = "an argument is not a plain tensor on a CPU or an NVIDIA GPU"
            return Complaint(reason, places.current_line())
        alike = self._variants_for(arguments)
        for variant in alike:
            if variant.passes.complaint and variant.guards.changed_answer() is None:
                return variant.passes.complaint
        if not family.is_spent(self._variants.get(arguments.family, ()), not alike):
            return None
        if alike:
            return changes.since(alike, "keeps changing")
        variation = self._subject.variation
        reason = "its arguments' sizes or numbers keep changing"
        if variation and variation.failure:
            reason += f", and it failed with symbols in their place: {variation.failure}"
        return Complaint(reason, places.current_line())

    def _settle(
        self, family: Family, arguments: _native.Arguments, complaint: Complaint, args: _Args
    ) -> None:
        self._remedies.choose(complaint, args)
        family.is_settled = True
        # Checking those that never served would only slow each call down.
        variants = self._variants.get(arguments.family, ())
        self._variants[arguments.family] = [
            v for v in variants if v.hits and not v.passes.complaint
        ]

    def _note_change(self, arguments: _native.Arguments, described: dict[str, str]) -> None:
        earlier, self._described = self._described, described
        if variants := self._variants_for(arguments):
            complaint = changes.since(variants, "has changed")
        elif earlier is not None and self._variants:
            complaint = changes.between_arguments(earlier, described)
        else:
            return
        self._planner.journal.note("a call is recorded again", *complaint[:2])

    def _record(
        self,
        arguments: _native.Arguments,
        family: Family,
        waiting: list[Variant],
        args: _Args,
        kwargs: _Kwargs,
        route: checkpoints.Route | None,
    ) -> Any:
        if not waiting:
            self._note_change(arguments, changes.describe_arguments(args, kwargs))
        alike = self._variants.get(arguments.family)
        guards = alike[0].guards if alike else self._latest_guards
        try:
            recording = Recording(self._subject, arguments, args, kwargs, guards)
        except Refusal as refusal:
            self._settle(family, arguments, Complaint(str(refusal), places.current_line()), args)
            return self._remedies.chosen()(*args, **kwargs)
        if route:
            route.take_recorded()
        stats.count("eager_runs")
        try:
            result = recording.run()
        except Abandoned as abandoned:
            reason = str(abandoned)
        else:
            return self._learn(recording, result, family, waiting, route is None)
        if route:
            route.reset()
        return self._start_again(recording, family, reason)

    def _start_again(self, recording: Recording, family: Family, reason: str) -> Any:
        """An error that comes once more is the call's own."""
        assert recording.symbolic is not None
        log = recording.symbolic.undo.log
        modes = [eager.entering(effects.Repeater(log))] if log.outcomes else []
        result = _native.call_within(modes, self._subject.function, *recording.given)
        recording.symbolic.retreat(reason)
        line = recording.complaint.line if recording.complaint else places.current_line()
        self._planner.journal.note("a recording with symbols is dropped", reason, line)
        if recording.tape.refused_node:
            # The rest of a graph can keep its symbols.
            self._remedies.learn_from(recording)
            self._settle(family, recording.arguments, Complaint(reason, line), recording.given[0])
        return result

    def _learn(
        self,
        recording: Recording,
        result: Any,
        family: Family,
        waiting: list[Variant],
        awaits_backward: bool,
    ) -> Any:
        complaint = recording.complaint
        try:
            if complaint is None:
                self._adopt(recording, family, waiting, awaits_backward)
                return result
        except Refusal as refusal:
            complaint = Complaint(str(refusal), places.current_line())
        except CannotBuild as error:
            if not self._remedies.takes(error):
                raise
            return result
        self._planner.journal.note("a recording is dropped", *complaint[:2])
        self._remedies.learn_from(recording)
        if not family.is_worth_another_try(complaint):
            self._settle(family, recording.arguments, complaint, recording.given[0])
        return result

    def _adopt(
        self, recording: Recording, family: Family, waiting: list[Variant], awaits_backward: bool
    ) -> None:
        transcript = Transcript(recording.tape)
        variant = next((v for v in waiting if v.passes.forward.has_forward_of(transcript)), None)
        if variant is None:
            variant = Variant(self._planner, recording, _compile_derivative)
            is_first, self._latest_guards = self._latest_guards is None, variant.guards
            family.note_recording()
            # The next recording has stand-ins for what this one would have to check.
            if recording.is_superseded:
                return
            # One call is enough to warm up. A later variant waits for a call that it can serve.
            is_due = is_first or self._subject.is_guarded_by_caller
            if is_due and recording.backward is None and not variant.interface.writes:
                variant.passes.compile()
            self._promote(recording.arguments.family, variant)
        if recording.backward is not None and awaits_backward:
            variant.await_backward(recording)


def _compile_derivative(passes: Passes, function: Callable[..., Any]) -> CompiledFunction:
    own, types = passes.subject, rules.new_types()
    variation = own.variation and own.variation.afresh(types)
    subject = Subject(function, types, variation, own.is_guarded_by_caller)
    is_static = variation is None or variation.keeps_sizes_fixed
    return CompiledFunction(subject, passes.planner, OfDerivative(passes, function), is_static)
