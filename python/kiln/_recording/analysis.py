"""Works out, from a call that has just run, how a replay meets its caller."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from kiln._base.errors import Refusal
from kiln._guards.settings import Settings
from kiln._guards.state import State
from kiln._private import autograd, core, eager
from kiln._programs import host
from kiln._recording import draws, result_paths, tensors
from kiln._recording.backward import BackwardRecording
from kiln._recording.interface import Interface
from kiln._recording.region import Region
from kiln._recording.results import Results
from kiln._recording.tape import Tape
from kiln._recording.writes import Changed, Writes
from kiln._symbolic import graphs
from kiln._symbolic.shells import Shells
from kiln._symbolic.stand_ins import StandIns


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


class Analysis:
    """`runs_backward` says that the call has run a backward pass itself."""

    def __init__(
        self,
        tape: Tape,
        state: State,
        settings: Settings,
        stand_ins: StandIns | None,
        runs_backward: bool,
    ) -> None:
        self._tape, self._state, self._settings = tape, state, settings
        self._stand_ins, self._runs_backward = stand_ins, runs_backward
        self._tensors = tape.tensors
        self.backward: BackwardRecording | None = None
        self.picked: list[Any] = []
        self._positions: dict[int, int] = {}
        # By id: the objects that the guards can reach, and those that they must pick.
        self._known: set[int] = set()
        self.wanted: list[int] = []

    def _pick(self, value: Any) -> int:
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.picked)
            self.picked.append(value)
        return self._positions[id(value)]

    def run(self, result: Any, changed: Changed, first_node: int) -> Any:
        """Gives what the caller is to get."""
        recorder, seen, stand_ins = self._tape.recorder, self._tensors, self._stand_ins
        known = {id(x): x for x in (*self._state.arguments.objects, *self._state.survey.objects)}
        self._known = set(known)
        known.update({key: old.tensor for key, old in seen.before.items()})
        # The call may have read their sizes from the originals.
        for shell in self._state.bypassed():
            Shells(recorder.shells).pin(shell)
        assigned = seen.with_new_grads()
        writes = Writes(changed, known, stand_ins.places if stand_ins else {})
        # The trace's inputs are not all known until its results have been seen.
        late: list[Any] = []
        grads, operands, writes.operands = [x.grad for x in assigned], writes.operands, []
        whole = (result, grads, operands) if assigned or writes else result
        results = Results(whole, known, late, recorder, stand_ins.originals if stand_ins else {})
        plain, numbers = results.outputs, results.numbers
        outputs = [results.wrappers.pop(k, output) for k, output in enumerate(plain)]
        results.outputs, results.numbers = [], []
        differentiable = [k for k, output in enumerate(outputs) if output.grad_fn]
        self.results = [outputs[k] for k in differentiable]
        self._paths = result_paths.paths_to(self.results, result, known)
        shells = stand_ins.by_original if stand_ins else {}
        self.region = region = Region(self.results, known, first_node, shells)
        results.check_views(region.edges)
        if region.topology.has_python_nodes or self._tape.has_subclass_ops:
            seen.declare_unused()
        self._tape.blanks.finish()
        recorder.finish_forward(plain, numbers)
        self.inputs: list[torch.Tensor] = list(recorder.inputs)
        for tensor in self.inputs:
            self._pick(tensor)
        results.locate([self._pick(value) for value in late])
        self._describe(results, writes, assigned, differentiable, known, outputs)
        views = [
            k
            for position, k in enumerate(differentiable)
            if eager.base_of(outputs[k]) is not None and not region.topology.reached_by[~position]
        ]
        if differentiable:
            self._await_backward(outputs, first_node)
        if not (views or stand_ins):
            return result
        with torch.enable_grad():
            for k in views:
                outputs[k] = _Whole.apply(outputs[k])
        # The caller gets what a replay would give, which holds no stand-in.
        changed.undo()
        changed.logs = []
        return self.interface.finish([*outputs, *(number.hint for number in numbers)], self.picked)

    def _await_backward(self, outputs: list[torch.Tensor], first_node: int) -> None:
        stand_ins = self._stand_ins
        backward = self.backward = BackwardRecording(
            self._tape, self.region, self.results, stand_ins, self.interface.tangent_count
        )
        backward.inner_results = [
            weakref.ref(self.results[k]) for k in self.interface.inner_results
        ]
        if stand_ins:
            visible: list[Any] = [*outputs, *map(eager.base_of, outputs)]
            backward.visible = [weakref.ref(x) for x in visible if x in stand_ins.shells]
            graphs.keep_usable(stand_ins.shells, self.results, first_node, backward.is_under_way)

    def _describe(
        self,
        results: Results,
        writes: Writes,
        assigned: list[torch.Tensor],
        differentiable: list[int],
        known: dict[int, Any],
        outputs: list[torch.Tensor],
    ) -> None:
        seen, inputs = self._tensors, self.inputs
        owners = self._grad_owners(assigned)
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for k, tensor in enumerate(inputs):
            groups[core.storage_address(tensor)].append(k)
        shared = [group for group in groups.values() if len(group) > 1]
        self.interface = Interface(
            results,
            writes,
            self._settings,
            self._generators(known),
            self._tape.effect,
            self._tape.checks_after_effect,
            grad_owners=[self._pick(owner) for owner in owners],
            grads=tensors.describe_grads(
                self._state.types, owners, [seen.before[id(x)].grad for x in owners]
            ),
            assigned=[self._pick(owner) for owner in assigned],
            groups=shared,
            sharing=tensors.sharing(inputs, shared),
            offsets=[int(tensor.storage_offset()) for tensor in inputs],
            depends_on_offsets=self._tape.depends_on_offsets,
            new_versions=seen.with_new_versions(inputs),
            facts=[(f, self._pick(known[key]), was) for (f, key), was in self._state.facts.items()],
            topology=self.region.topology,
            differentiable_outputs=differentiable,
            differentiable_inputs=[self._pick(tensor) for tensor in self.region.inputs],
            result_paths=self._paths,
            inner_results=self._inner_results(),
            unsaved_arguments=self._unsaved_arguments(),
            has_mutable_arguments=not all(
                issubclass(type(x), torch.Tensor) for x in self._state.arguments.objects
            ),
            is_symbolic=self._stand_ins is not None,
            has_subclasses=any(
                issubclass(cls, torch.Tensor) and cls not in host.TENSOR_TYPES
                for cls in map(type, (*self.picked, *outputs))
            ),
            has_reentrant_checkpoint=bool(
                self._stand_ins and self._stand_ins.checkpointing.is_used
            ),
        )
        self.interface.grad_inputs = [
            k for k, x in enumerate(self.picked) if id(x) not in self._known
        ]
        owner_of = seen.grad_owners
        self.wanted = [id(x if id(x) in self._known else owner_of[id(x)]) for x in self.picked]

    def inputs_behind(self, saved: list[Any]) -> set[int]:
        """The positions of the inputs that some of what autograd has saved comes from."""
        if not all(map(tensors.is_recordable, saved)):
            return set(range(len(self.inputs)))
        firsts = self._tape.recorder.inputs_behind(saved)
        storages = {
            core.storage_address(self.inputs[k]) for k in firsts if 0 <= k < len(self.inputs)
        }
        return {k for k, x in enumerate(self.inputs) if core.storage_address(x) in storages}

    @functools.cached_property
    def _saved(self) -> list[torch.Tensor]:
        """Checkpointing saves its arguments, and nothing else that it needs."""
        return [x for _, _, own in self.region.saved for x in own if tensors.is_recordable(x)]

    def _inner_results(self) -> frozenset[int]:
        kept, reached_by = (
            set(map(core.storage_address, self._saved)),
            self.region.topology.reached_by,
        )
        return frozenset(
            k
            for k, x in enumerate(self.results)
            if reached_by[~k] or (tensors.is_recordable(x) and core.storage_address(x) in kept)
        )

    def _unsaved_arguments(self) -> list[int]:
        kept = set(map(core.storage_address, self._saved))
        loose = [
            k
            for k, x in enumerate(self.inputs)
            if not self._tensors.is_stable(x) and core.storage_address(x) not in kept
        ]
        return sorted(self.inputs_behind(self._saved).intersection(loose)) if loose else []

    def _grad_owners(self, assigned: list[torch.Tensor]) -> list[torch.Tensor]:
        seen, runs_backward = self._tensors, self._runs_backward
        if runs_backward and any(x.grad_fn or autograd.hooks_of(x) for x in self.inputs):
            raise Refusal("it runs a backward pass that fires hooks or leaves the call")
        reads_grads = any(id(value) not in self._known for value in self.picked)
        if not (runs_backward or assigned or reads_grads or "grad" in self._state.reads.names):
            return []
        return [
            old.tensor
            for key, old in seen.before.items()
            if key in self._known and old.tensor.is_leaf
        ]

    def _generators(self, known: Collection[int]) -> list[torch.Generator]:
        generators = list(self._tape.generators)
        if any(
            id(g) not in known and g is not draws.default_generator(g.device) for g in generators
        ):
            raise Refusal("it draws from a generator that Kiln cannot trace back")
        return generators
