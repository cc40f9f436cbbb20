"""Decides, for each call, whether to replay it, record it, run it eagerly or hand it over."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kiln import _native
from kiln._base import places, stats
from kiln._base.errors import KilnError, Refusal
from kiln._dispatch import changes, rates
from kiln._dispatch.variant import EAGER, WAITING, Outcome, Variant
from kiln._guards import rules, settings
from kiln._guards.state import State
from kiln._private import eager
from kiln._programs import host
from kiln._programs.compiler import ProgramCompiler
from kiln._recording.recording import Recording, Subject
from kiln._recording.tape import Complaint
from kiln._replay.plan import Take

# Sizes and numbers may take this many values, or the second figure if they are to stay static.
_MOST_SHAPES, _MOST_STATIC_SHAPES = 2, 64
# They may take more while they recur, since a recording costs far less than a trace.
_MOST_RECURRING_SHAPES, _REPLAYS_PER_SHAPE = 16, 16
_MOST_FAMILIES = 64
_MOST_VARIANTS = 8  # for one set of arguments
# Recordings in a row that could not be replayed, and that never were.
_MOST_REFUSED, _MOST_UNUSED = 3, 6
# Each recording beyond the first few must have been paid for by this many replays.
_FREE_RECORDINGS, _REPLAYS_PER_RECORDING = 96, 50
_MOST_AWAITING_BACKWARD = 2


@dataclass
class _Family:
    """The calls whose arguments differ only in sizes and numbers."""

    keys: set[bytes] = field(default_factory=set)
    is_handed_over: bool = False
    recordings: int = 0
    refused: int = 0
    unused: int = 0

    latest: Variant | None = None
    state: State | None = None  # of a recording that was refused
    # Each tensor's sizes, with None for those that have changed; until Dynamo has been told.
    sizes: list[list[int | None]] = field(default_factory=list)

    def note_sizes(self, tensors: Sequence[torch.Tensor]) -> None:
        if [len(sizes) for sizes in self.sizes] != [x.dim() for x in tensors]:
            self.sizes = [list(x.shape) for x in tensors]
        self.sizes = [
            [old if old == new else None for old, new in zip(sizes, x.shape, strict=True)]
            for sizes, x in zip(self.sizes, tensors, strict=True)
        ]


class CompiledFunction(rules.Wrapper):
    """`substitute` takes a call's arguments, and makes what serves the calls that are handed over.
    Without one, they raise."""

    def __init__(
        self,
        function: Callable[..., Any],
        compiler: ProgramCompiler,
        substitute: Callable[[Sequence[Any]], Callable[..., Any]] | None,
        is_static: bool = False,
        is_guarded_by_caller: bool = False,
    ) -> None:
        self.__wrapped__ = function
        self._types = rules.new_types()
        self._subject = Subject(function, self._types, is_guarded_by_caller)
        self._compiler = compiler
        self._make_substitute = substitute
        self._substitute: Callable[..., Any] | None = None
        self._is_static = is_static or is_guarded_by_caller
        self._variants: dict[bytes, list[Variant]] = {}
        self._families: dict[Any, _Family] = {}
        # Attributes that no code names, and whose change was seen to make no difference.
        self._irrelevant: set[str] = set()
        self._reasons: set[str] = set()
        self._rates = rates.Rates()
        self._recorded_arguments: dict[str, str] | None = None
        self._recording = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        if self._rates.is_in_use and (groups := self._rates.numbers()):
            with rates.as_tensors(groups):
                return self(*args, **kwargs)
        waiting = []
        try:
            arguments = _native.Arguments(self._types, args, kwargs)
            variants: Sequence[Variant] = self._variants.get(arguments.key, ())
            for variant in variants:
                picked = variant.guards.check(arguments)
                if picked is None:
                    continue
                result = variant.run(picked, args, kwargs)
                if type(result) is not Outcome:
                    if variant is not variants[0]:
                        self._promote(arguments.key, variant)
                    return result
                if result is EAGER:
                    return self._run_eagerly(args, kwargs)
                if result is WAITING:
                    waiting.append(variant)
        except Refusal as refusal:
            return self._hand_over(self._complain(str(refusal)), None, args)(*args, **kwargs)
        return self._serve_otherwise(arguments, waiting, args, kwargs)

    def _promote(self, key: bytes, variant: Variant) -> None:
        others = [other for other in self._variants.get(key, ()) if other is not variant]
        self._variants[key] = [variant, *others][:_MOST_VARIANTS]

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stats.count("eager_runs")
        return self.__wrapped__(*args, **kwargs)

    def _complain(self, reason: str) -> Complaint:
        return Complaint(reason, places.current_line())

    def _serve_otherwise(
        self,
        arguments: _native.Arguments,
        waiting: list[Variant],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if settings.is_interposed():
            return (
                self.__wrapped__(*args, **kwargs)
                if eager.mode_count()
                else self._run_eagerly(args, kwargs)
            )
        kind = (arguments.family, settings.kind_of_call())
        family = self._families.get(kind) or _Family()
        if family.is_handed_over and self._substitute and not family.sizes:
            return self._substitute(*args, **kwargs)
        given = [x for x in arguments.objects if isinstance(x, torch.Tensor)]
        is_plain = not arguments.has_unusual_tensor and all(
            type(x) in host.TENSOR_TYPES for x in given
        )
        if not self._is_static:
            family.note_sizes(given if is_plain else [])
        complaint: Complaint | None
        if family.is_handed_over:
            complaint = None
        elif not is_plain:
            complaint = self._complain(
                "an argument is not a plain tensor on a CPU or an NVIDIA GPU"
            )
        elif kind not in self._families and len(self._families) >= _MOST_FAMILIES:
            complaint = self._complain("the structure of its arguments keeps changing")
        else:
            complaint = self._objection(arguments, self._families.setdefault(kind, family), given)
        if complaint:
            self._hand_over(complaint, family, args)
        if family.is_handed_over and self._substitute:
            # Dynamo would otherwise spend a whole trace on finding out which sizes change.
            sizes, family.sizes = family.sizes, []
            with eager.as_dynamic(zip(given, sizes, strict=False)):
                return self._substitute(*args, **kwargs)
        is_awaited = any(len(variant.recordings) >= _MOST_AWAITING_BACKWARD for variant in waiting)
        if is_awaited or settings.is_capturing() or not self._recording.acquire(blocking=False):
            return self._run_eagerly(args, kwargs)
        try:
            return self._record(arguments, family, waiting, args, kwargs)
        finally:
            self._recording.release()

    def _objection(
        self, arguments: _native.Arguments, family: _Family, given: list[torch.Tensor]
    ) -> Complaint | None:
        """Why a call of this kind is not to be recorded."""
        variants = self._variants.get(arguments.key, [])
        if complaint := next(
            (v.complaint for v in variants if v.complaint and v.guards.settings_hold()), None
        ):
            return complaint
        if not self._subject.is_guarded_by_caller and any(map(eager.is_marked_dynamic, given)):
            return self._complain("an argument is marked as dynamic")
        if settings.kind_of_call()[-1]:
            return self._complain("it is called under saved-tensor hooks, as by checkpointing")
        replays = sum(v.hits for key in family.keys for v in self._variants.get(key, ()))
        recurring = min(replays // _REPLAYS_PER_SHAPE + 1, _MOST_RECURRING_SHAPES)
        most_shapes = _MOST_STATIC_SHAPES if self._is_static else max(_MOST_SHAPES, recurring)
        if arguments.key not in family.keys and len(family.keys) >= most_shapes:
            return self._complain("its arguments' sizes or numbers keep changing")
        is_idle = family.latest is not None and not family.latest.hits
        if (family.unused >= _MOST_UNUSED and is_idle and arguments.key in family.keys) or (
            family.recordings > _FREE_RECORDINGS + replays // _REPLAYS_PER_RECORDING
        ):
            what, line = changes.since(variants)
            return Complaint(f"{what} keeps changing{self._rates.advice()}", line)
        return None

    def _hand_over(
        self, complaint: Complaint, family: _Family | None, args: Sequence[Any]
    ) -> Callable[..., Any]:
        if self._make_substitute is None:
            raise KilnError(
                f"kiln.compile cannot replay this call, since {complaint}. Without fullgraph=True "
                "it would go to torch.compile."
            )
        if str(complaint) not in self._reasons:
            self._reasons.add(str(complaint))
            if self._subject.is_guarded_by_caller:
                self._compiler.journal.note("a graph goes to AOTAutograd", *complaint[:2])
            else:
                self._compiler.journal.note("a call goes to torch.compile", *complaint[:2])
                stats.count_hand_over(str(complaint))
        if family is not None:
            family.is_handed_over, family.state, family.latest = True, None, None
            for key in family.keys:
                # Checking those that never served would only slow each call down.
                self._variants[key] = [
                    v for v in self._variants.get(key, ()) if v.hits and not v.complaint
                ]
        if self._substitute is None:
            self._substitute = self._make_substitute(args)
        return self._substitute

    def _note_change(self, key: bytes, described: dict[str, str]) -> None:
        earlier, self._recorded_arguments = self._recorded_arguments, described
        if variants := self._variants.get(key):
            what, line = changes.since(variants)
            complaint = Complaint(f"{what} has changed", line)
        elif earlier is not None and self._variants:
            complaint = changes.between_arguments(earlier, described)
        else:
            return
        self._compiler.journal.note("a call is recorded again", *complaint[:2])

    def _record(
        self,
        arguments: _native.Arguments,
        family: _Family,
        waiting: list[Variant],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not waiting:
            self._note_change(arguments.key, changes.describe_arguments(args, kwargs))
        try:
            recording = Recording(self._subject, arguments, family.state)
        except Refusal as refusal:
            return self._hand_over(self._complain(str(refusal)), family, args)(*args, **kwargs)
        stats.count("eager_runs")
        result = recording.run(args, kwargs)
        complaint, family.state = recording.complaint, None
        state = recording.state
        reached = (
            [*arguments.objects, *state.guards.objects] if "param_groups" in state.names else []
        )
        if self._rates.learn(reached, state.reads_rates) and complaint is None:
            return result
        if complaint is None:
            family.refused = 0
            try:
                self._adopt(recording, arguments, family, waiting)
            except Refusal as refusal:
                self._hand_over(self._complain(str(refusal)), family, args)
            return result
        family.refused += 1
        family.state = state
        self._compiler.journal.note("a recording is dropped", *complaint[:2])
        if not complaint.may_pass or family.refused >= _MOST_REFUSED:
            self._hand_over(complaint, family, args)
        return result

    def _adopt(
        self,
        recording: Recording,
        arguments: _native.Arguments,
        family: _Family,
        waiting: list[Variant],
    ) -> None:
        take, key = Take(recording.tape), arguments.key
        variant = next((other for other in waiting if other.forward.has_forward_of(take)), None)
        if variant is None:
            alike = [
                other for other in self._variants.get(key, ()) if other.forward.has_forward_of(take)
            ]
            self._learn_irrelevant(alike, recording.state)
            variant = Variant(
                self._subject, self._compiler, recording, recording.seal(self._irrelevant)
            )
            family.recordings += 1
            is_idle = family.latest is not None and not family.latest.hits and key in family.keys
            family.unused = family.unused + 1 if is_idle else 1
            family.latest = variant
            family.keys.add(key)
            if recording.backward is None:
                variant.compile(like=alike)
            self._promote(key, variant)
        if recording.backward is not None:
            variant.learn_from(recording.backward, arguments.roots)

    def _learn_irrelevant(self, alike: list[Variant], state: State) -> None:
        for variant in alike:
            path = variant.guards.difference if variant.guards.settings_hold() else None
            unnamed = [
                key for key, is_attribute in path or () if is_attribute and key not in state.names
            ]
            self._irrelevant.update(unnamed[:1])


class RecordedGraph(CompiledFunction):
    """For a graph of Dynamo's, whose guards hold each of its distinct tensors to one geometry."""

    def __init__(
        self,
        function: Callable[..., Any],
        compiler: ProgramCompiler,
        substitute: Callable[[Sequence[Any]], Callable[..., Any]],
    ) -> None:
        super().__init__(function, compiler, substitute, is_guarded_by_caller=True)
        self._latest: Variant | None = None

    def run(self, *args: torch.Tensor) -> Any:
        variant = self._latest
        if variant and variant.plan and variant.guards.settings_hold():
            result = variant.run([args[k] for k in variant.interface.picks], args, {})
            if type(result) is not Outcome:
                return result
        result = self(*args)
        variants = self._variants.get(_native.Arguments(self._types, args, {}).key)
        self._latest = variants[0] if variants and len(set(map(id, args))) == len(args) else None
        return result
