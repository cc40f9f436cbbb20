"""Decides, for each call, whether to replay it, record it, or serve it in some other way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kiln import _native
from kiln._base import locks, places, stats
from kiln._base.errors import CannotBuild, Complaint, Refusal, Remedy
from kiln._dispatch import changes, checkpoints, rates
from kiln._dispatch.family import MOST_AWAITING_BACKWARD, MOST_FAMILIES, MOST_VARIANTS, Family
from kiln._dispatch.remedies import Remedies
from kiln._dispatch.variant import EAGER, MISSED, WAITING, Outcome, Variant
from kiln._guards import rules, settings
from kiln._private import autograd, eager
from kiln._programs import host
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
        "_planner",
        "_rates",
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
        self._variants: dict[bytes, list[Variant]] = {}
        self._families: dict[Any, Family] = {}
        self._rates = rates.Rates()
        # The arguments of the latest recording.
        self._described: dict[str, str] | None = None
        self._recording = locks.new_lock()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._subject.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or eager.mode_count():
            return self._subject.function(*args, **kwargs)
        if self._rates.is_in_use and (groups := self._rates.numbers()):
            return rates.call_with_tensors(groups, self, args, kwargs)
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
            variants: Sequence[Variant] = self._variants.get(arguments.key, ())
            waiting = []
            for variant in variants:
                if (picked := variant.guards.check(arguments)) is None:
                    continue
                compiled = variant.passes.compiled or self._prepare(variant)
                if compiled is EAGER or (route and not route.admits(variant, compiled)):
                    return self._run_eagerly(args, kwargs)
                if isinstance(compiled, Outcome):
                    waiting += [variant] * (compiled is WAITING)
                    continue
                result = variant.run(compiled, picked, arguments, args, kwargs)
                if result is not MISSED:
                    if variant is not variants[0]:
                        self._promote(arguments.key, variant)
                    return result
        except Refusal as refusal:
            complaint = Complaint(str(refusal), places.current_line())
            return self._remedies.choose(complaint, args)(*args, **kwargs)
        if route:
            route.reset()
        return self._serve_otherwise(arguments, waiting, args, kwargs, route)

    def _prepare(self, variant: Variant) -> Any:
        return EAGER if self._remedies.cannot_build else variant.prepare()

    def _promote(self, key: bytes, variant: Variant) -> None:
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
            reason = "it is called under a transform, a tracer, a mode or anomaly detection"
            return self._run_eagerly(args, kwargs, reason)
        kind = (arguments.family, settings.kind_of_call())
        family = self._families.get(kind) or Family(self._is_static)
        given = [x for x in arguments.objects if issubclass(type(x), torch.Tensor)]
        if family.remedy is None and (complaint := self._objection(arguments, kind, family, given)):
            self._settle(family, complaint, args)
        if family.remedy:
            function = self._remedies.function_for(family.remedy)
            if route:
                route.take(function)
            if family.remedy is Remedy.PYTHON or not family.sizes:
                return function(*args, **kwargs)
            # Dynamo would otherwise spend a whole trace on finding out which sizes change.
            family.note_sizes(given)
            sizes, family.sizes = family.sizes, []
            with eager.as_dynamic(zip(given, sizes, strict=False)):
                return function(*args, **kwargs)
        is_awaited = any(len(v.passes.awaited) >= MOST_AWAITING_BACKWARD for v in waiting)
        if is_awaited or self._remedies.cannot_build or settings.is_capturing():
            return self._run_eagerly(args, kwargs)
        # Nothing can come between the test and the lock, since this thread has the GIL.
        if self._recording.locked():
            return self._run_eagerly(args, kwargs)
        turn = self._recording.acquire, self._recording.release
        given_on = arguments, family, waiting, args, kwargs, route
        return _native.call_within([turn], self._record, given_on, {})

    def _objection(
        self, arguments: _native.Arguments, kind: Any, family: Family, given: list[torch.Tensor]
    ) -> Complaint | None:
        """Why a call of this kind is not to be recorded."""
        if kind not in self._families and len(self._families) >= MOST_FAMILIES:
            reason = "the structure of its arguments keeps changing"
            return Complaint(reason, places.current_line(), Remedy.DYNAMO)
        self._families[kind] = family
        if arguments.has_unusual_tensor or any(type(x) not in host.TENSOR_TYPES for x in given):
            reason = "an argument is not a plain tensor on a CPU or an NVIDIA GPU"
            return Complaint(reason, places.current_line())
        family.note_sizes(given)
        for variant in self._variants.get(arguments.key, ()):
            if variant.passes.complaint and variant.guards.changed_answer() is None:
                return variant.passes.complaint
        if not self._subject.is_guarded_by_caller and any(map(eager.is_marked_dynamic, given)):
            return Complaint(
                "an argument is marked as dynamic", places.current_line(), Remedy.DYNAMO
            )
        complaint = family.objection(arguments.key, self._variants)
        return complaint and complaint._replace(reason=complaint.reason + self._rates.advice())

    def _settle(self, family: Family, complaint: Complaint, args: _Args) -> None:
        self._remedies.choose(complaint, args)
        family.settle(complaint.remedy)
        for key in family.keys:
            # Checking those that never served would only slow each call down.
            variants = self._variants.get(key, ())
            self._variants[key] = [v for v in variants if v.hits and not v.passes.complaint]

    def _note_change(self, key: bytes, described: dict[str, str]) -> None:
        earlier, self._described = self._described, described
        if variants := self._variants.get(key):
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
            self._note_change(arguments.key, changes.describe_arguments(args, kwargs))
        try:
            recording = Recording(self._subject, arguments, args, kwargs)
        except Refusal as refusal:
            self._settle(family, Complaint(str(refusal), places.current_line()), args)
            return self._remedies.function_for(Remedy.PYTHON)(*args, **kwargs)
        if route:
            route.take_recorded()
        stats.count("eager_runs")
        result = recording.run()
        complaint = recording.complaint
        if self._rates.learn_from(recording) and complaint is None:
            return result
        try:
            if complaint is None:
                self._adopt(recording, family, waiting, awaits_backward=route is None)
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
            self._settle(family, complaint, args)
        return result

    def _adopt(
        self, recording: Recording, family: Family, waiting: list[Variant], awaits_backward: bool
    ) -> None:
        transcript, key = Transcript(recording.tape), recording.arguments.key
        variant = next((v for v in waiting if v.passes.forward.has_forward_of(transcript)), None)
        if variant is None:
            variant = Variant(self._planner, recording)
            if recording.backward is None:
                variant.passes.compile()
            family.add(key, variant)
            self._promote(key, variant)
        if recording.backward is not None and awaits_backward:
            variant.await_backward(recording)
