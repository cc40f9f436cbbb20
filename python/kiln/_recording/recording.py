"""Runs one call eagerly, and works out all that replaying it takes."""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Complaint, Refusal, Remedy
from kiln._guards.settings import Settings
from kiln._guards.state import Reads, State
from kiln._private import autograd, core, eager, settings
from kiln._recording import draws, scalars, tensors
from kiln._recording.backward import BackwardRecording
from kiln._recording.interface import Interface
from kiln._recording.locator import Locator
from kiln._recording.region import Region
from kiln._recording.results import Results
from kiln._recording.tape import Tape
from kiln._recording.watcher import Watcher


@dataclass(frozen=True)
class Subject:
    """A function to record."""

    function: Callable[..., Any]
    types: _native.Types
    is_guarded_by_caller: bool


def _pausing_collector() -> settings.Change:
    return gc.disable, gc.enable if gc.isenabled() else tuple


def _undisturbed() -> list[settings.Change]:
    """Keeps all of the call in sight, and nothing else.

    A finalizer's work is no part of it, nor are casts that autocast has kept.
    """
    return [
        _pausing_collector(),
        (torch.clear_autocast_cache, torch.clear_autocast_cache),
        scalars.MADE_VISIBLE,
        *settings.changes_to(((settings.BACKWARD_THREADS, False), (settings.SCRIPT_FUSION, False))),
    ]


class _Whole(torch.autograd.Function):
    """Gives a view a node of its own. A write to it would otherwise lead around that node."""

    @staticmethod
    def forward(ctx: Any, view: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return view.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


eager.hide_from_dynamo(_Whole.backward.__code__)


class Recording:
    """One eager call. After `run`, `complaint` says why it is not replayed, or `seal` follows."""

    def __init__(
        self, subject: Subject, arguments: _native.Arguments, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.tape = Tape(Locator(subject.function))
        self.subject, self.arguments, self.given = subject, arguments, (args, kwargs)
        self.backward: BackwardRecording | None = None
        self.picked: list[Any] = []
        self._settings = Settings()
        self._tensors = self.tape.tensors
        for value in arguments.objects:
            if issubclass(type(value), torch.Tensor):
                self._tensors.add(value, isinstance(value, torch.nn.Parameter))
        state = State(subject.types, arguments, self.given, Reads(), self._tensors.add)
        if not subject.is_guarded_by_caller:
            state.watch(subject.function)
        state.meet_new_objects()
        self.state = state
        self.watcher = Watcher(self.tape, lambda: state, lambda: False)
        self._positions: dict[int, int] = {}
        # By id: the objects that the guards can reach, and those that they must pick.
        self._known: set[int] = set()
        self._wanted: list[int] = []

    @property
    def complaint(self) -> Complaint | None:
        return self.tape.refusal

    def run(self, beneath: eager.Mode | None = None) -> Any:
        """`beneath` is given the ops that the tape runs."""
        first_node, observer = autograd.next_sequence_number(), self.watcher.observer
        modes = [eager.entering(mode) for mode in (beneath, self.tape) if mode]
        watching = [] if self.subject.is_guarded_by_caller else [(observer.start, observer.stop)]
        return _native.call_within(
            _undisturbed(), self._run_and_analyse, ([*modes, *watching], first_node), {}
        )

    def _run_and_analyse(self, changes: list[settings.Change], first_node: int) -> Any:
        self.tape.locator.start(sys._getframe())
        try:
            if self.subject.is_guarded_by_caller:
                result = _native.call_within(changes, self.subject.function, *self.given)
            else:
                result = _native.call_within(
                    changes, self.watcher.call, (self.subject.function, *self.given), {}
                )
        finally:
            self.tape.locator.stop()
            self.watcher.finish()
        try:
            self._check_nothing_changed()
            if not self.complaint:
                return self._analyse(result, first_node)
        except Refusal as refusal:
            self.tape.refuse(refusal)
        finally:
            self._tensors.forget()
        return result

    def _check_nothing_changed(self) -> None:
        if self._settings.have_changed(self.tape.settings.is_touched):
            # The next call may find it as it leaves it.
            refusal = Refusal("it leaves a setting of PyTorch changed", line=self._line())
            self.tape.refuse(refusal, may_pass=True)
        reader, changed = self.watcher.reader, ""
        has_cached, has_cached_objects = reader.outsiders.take_new_entries() if reader else (0, 0)
        # The ops that filled a cache must not be replayed, unless they have no effect.
        has_effects = self.tape.generators or self.tape.effect or self._tensors.are_written()
        path = self.state.first_change()
        if path is not None:
            changed = places.spell(path)
        elif self._tensors.have_moved():
            changed = "a tensor's .data"
        # A call that sets something up may well do more that it will not do again.
        if (changed or has_cached) and self.complaint:
            self.tape.refusal = self.complaint._replace(may_pass=True)
        elif changed:
            reason = f"it keeps changing {changed}"
            self.tape.refusal = Complaint(reason, self._line(path), Remedy.DYNAMO, True)
        elif has_cached_objects or (has_cached and has_effects):
            reason = "it keeps adding to an lru_cache"
            self.tape.refusal = Complaint(reason, self._line(), may_pass=True)

    def _line(self, path: places.Path | None = None) -> str:
        if path:
            return places.line_that_reads(path, self.state.reads.users_code)
        return places.line_of(self.subject.function)

    def _pick(self, value: Any) -> int:
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.picked)
            self.picked.append(value)
        return self._positions[id(value)]

    def _analyse(self, result: Any, first_node: int) -> Any:
        recorder, seen = self.tape.recorder, self._tensors
        known = {id(x): x for x in (*self.arguments.objects, *self.state.survey.objects)}
        self._known = set(known)
        known.update({key: old.tensor for key, old in seen.before.items()})
        assigned = seen.with_new_grads()
        # The trace's inputs are not all known until its results have been seen.
        late: list[Any] = []
        whole = (result, [owner.grad for owner in assigned]) if assigned else result
        results = Results(whole, known, late, recorder)
        outputs, results.outputs = results.outputs, []
        differentiable = [k for k, output in enumerate(outputs) if output.grad_fn]
        self.results = [outputs[k] for k in differentiable]
        self.region = region = Region(self.results, known, first_node)
        results.check_views(region.edges)
        if region.topology.has_python_nodes:
            seen.declare_unused()
        self.tape.blanks.finish()
        recorder.finish_forward(outputs)
        self.inputs: list[torch.Tensor] = list(recorder.inputs)
        for tensor in self.inputs:
            self._pick(tensor)
        results.locate([self._pick(value) for value in late])
        self._describe(results, assigned, differentiable, known)
        if not differentiable:
            return result
        self.backward = BackwardRecording(self.tape, region)
        views = [
            k
            for position, k in enumerate(differentiable)
            if eager.base_of(outputs[k]) is not None and not region.topology.reached_by[~position]
        ]
        if not views:
            return result
        with torch.enable_grad():
            for k in views:
                outputs[k] = _Whole.apply(outputs[k])
        rebuilt = results.build(outputs, self.picked)
        return rebuilt[0] if assigned else rebuilt

    def _describe(
        self,
        results: Results,
        assigned: list[torch.Tensor],
        differentiable: list[int],
        known: dict[int, Any],
    ) -> None:
        seen, inputs = self._tensors, self.inputs
        owners = self._grad_owners(assigned)
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for k, tensor in enumerate(inputs):
            groups[core.storage_address(tensor)].append(k)
        shared = [group for group in groups.values() if len(group) > 1]
        self.interface = Interface(
            results,
            self._settings,
            self._generators(known),
            self.tape.effect,
            grad_owners=[self._pick(owner) for owner in owners],
            grads=tensors.describe_grads(
                self.subject.types, owners, [seen.before[id(x)].grad for x in owners]
            ),
            assigned=[self._pick(owner) for owner in assigned],
            groups=shared,
            sharing=tensors.sharing(inputs, shared),
            offsets=[int(tensor.storage_offset()) for tensor in inputs],
            depends_on_offsets=self.tape.depends_on_offsets,
            new_versions=seen.with_new_versions(inputs),
            facts=[(f, self._pick(known[key]), was) for (f, key), was in self.state.facts.items()],
            topology=self.region.topology,
            differentiable_outputs=differentiable,
            differentiable_inputs=[self._pick(tensor) for tensor in self.region.inputs],
            unsaved_arguments=self._unsaved_arguments(),
            has_mutable_arguments=not all(
                issubclass(type(x), torch.Tensor) for x in self.arguments.objects
            ),
        )
        self.interface.grad_inputs = [
            k for k, x in enumerate(self.picked) if id(x) not in self._known
        ]
        owner_of = seen.grad_owners
        self._wanted = [id(x if id(x) in self._known else owner_of[id(x)]) for x in self.picked]

    def inputs_behind(self, saved: list[Any]) -> set[int]:
        """The positions of the inputs that some of what autograd has saved comes from."""
        if not all(map(tensors.is_recordable, saved)):
            return set(range(len(self.inputs)))
        firsts = self.tape.recorder.inputs_behind(saved)
        storages = {
            core.storage_address(self.inputs[k]) for k in firsts if 0 <= k < len(self.inputs)
        }
        return {k for k, x in enumerate(self.inputs) if core.storage_address(x) in storages}

    def _unsaved_arguments(self) -> list[int]:
        saved = [x for _, _, own in self.region.saved for x in own]
        kept = {core.storage_address(x) for x in saved if tensors.is_recordable(x)}
        loose = [
            k
            for k, x in enumerate(self.inputs)
            if not self._tensors.is_stable(x) and core.storage_address(x) not in kept
        ]
        # Checkpointing saves its arguments, and nothing else that it needs.
        plain = [x for x in saved if tensors.is_recordable(x)]
        return sorted(self.inputs_behind(plain).intersection(loose)) if loose else []

    def _grad_owners(self, assigned: list[torch.Tensor]) -> list[torch.Tensor]:
        seen, runs_backward = self._tensors, self.watcher.runs_backward
        if runs_backward and any(x.grad_fn or autograd.hooks_of(x) for x in self.inputs):
            raise Refusal("it runs a backward pass that fires hooks or leaves the call")
        reads_grads = any(id(value) not in self._known for value in self.picked)
        if not (runs_backward or assigned or reads_grads or "grad" in self.state.reads.names):
            return []
        return [
            old.tensor
            for key, old in seen.before.items()
            if key in self._known and old.tensor.is_leaf
        ]

    def _generators(self, known: Collection[int]) -> list[torch.Generator]:
        generators = list(self.tape.generators)
        if any(
            id(g) not in known and g is not draws.default_generator(g.device) for g in generators
        ):
            raise Refusal("it draws from a generator that Kiln cannot trace back")
        return generators

    def seal(self) -> _native.Guards:
        tape = self.tape
        can_be_captured = not (tape.generators or tape.has_checks)
        needed = self._settings.needed(
            tape.is_all_pointwise, can_be_captured, tape.settings.is_touched
        )
        # All that the walk makes stays alive, so a collection would only visit it in vain.
        guards: _native.Guards = _native.call_within(
            [_pausing_collector()], self.state.guards, (needed,), {}
        )
        objects = [*self.arguments.objects, *guards.snapshot.objects]
        positions = {id(value): k for k, value in reversed(list(enumerate(objects)))}
        if not all(key in positions for key in self._wanted):
            raise Refusal("it uses an object that is no longer where it found it")
        self.interface.picks = [positions[key] for key in self._wanted]
        guards.pick(self.interface.picks)
        guards.let_go()
        return guards
