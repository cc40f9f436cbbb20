"""Runs one call eagerly, and works out all that replaying it takes."""

import contextlib
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.errors import Refusal
from kiln._guards.settings import Settings
from kiln._guards.state import State
from kiln._private import core, eager
from kiln._recording import draws, scalars, tensors
from kiln._recording.locator import Locator
from kiln._recording.region import BackwardRecording, Region
from kiln._recording.results import Results
from kiln._recording.tape import Complaint, Tape
from kiln._recording.watcher import Watcher


@dataclass(frozen=True)
class Subject:
    """A function to record."""

    function: Callable[..., Any]
    types: _native.Types
    is_guarded_by_caller: bool

    def state(
        self,
        roots: list[Any],
        on_tensor: Callable[[torch.Tensor], None],
        earlier: State | None,
        ignored: Collection[str] = (),
    ) -> State:
        function = None if self.is_guarded_by_caller else self.function
        return State(self.types, function, roots, on_tensor, earlier, ignored)


@dataclass
class Interface:
    """How a replay meets its caller.

    Positions are among the objects that the guards pick, which start with the trace's inputs.
    """

    results: Results
    settings: Settings
    generators: list[torch.Generator]
    effect: str
    # Where the guards pick a tensor and the input is its `.grad`.
    grad_inputs: list[int]
    # The tensors whose `.grad` matters, what those were like, and whose the call sets.
    grad_owners: list[int]
    grads: bytes
    assigned: list[int]
    # Inputs that share storage, and how.
    groups: list[list[int]]
    sharing: list[Any]
    offsets: list[int]
    depends_on_offsets: bool
    new_versions: list[int]
    # What autograd connects: positions among the outputs, and among the picked.
    differentiable_outputs: list[int] = field(default_factory=list)
    differentiable_inputs: list[int] = field(default_factory=list)
    # Where each of the picked is among the arguments' objects, followed by the state's.
    picks: list[int] = field(default_factory=list)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps all of the call in sight, and nothing else.

    A finalizer's work is no part of it, nor are casts that autocast has kept. Autograd's other
    threads and TorchScript's fused kernels would hide some of it.
    """
    collects = gc.isenabled()
    gc.disable()
    torch.clear_autocast_cache()
    try:
        with (
            scalars.made_visible(),
            torch.autograd.set_multithreading_enabled(False),
            eager.without_script_fusion(),
        ):
            yield
    finally:
        torch.clear_autocast_cache()
        if collects:
            gc.enable()


class Recording:
    """After `run`, `complaint` says why the call cannot be replayed, or else `seal` follows."""

    def __init__(
        self, subject: Subject, arguments: _native.Arguments, earlier: State | None
    ) -> None:
        self.tape = Tape(Locator(subject.function))
        self.backward: BackwardRecording | None = None
        self.picked: list[Any] = []
        self._subject, self._arguments = subject, arguments
        self._settings = Settings()
        self._tensors = self.tape.tensors
        for value in arguments.objects:
            if isinstance(value, torch.Tensor):
                self._tensors.add(value, isinstance(value, torch.nn.Parameter))
        self.state = subject.state(arguments.roots, self._tensors.add, earlier)
        if not subject.is_guarded_by_caller:
            self.state.add_arguments(arguments.objects)
        self.tapped: list[torch.Tensor] = []
        self._positions: dict[int, int] = {}
        # By id: the objects that the guards can reach, and those that they must pick.
        self._known: set[int] = set()
        self._wanted: list[int] = []

    @property
    def complaint(self) -> Complaint | None:
        return self.tape.refusal

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self.state
        watcher = Watcher(self.tape, lambda: state, lambda: False)
        first_node = eager.next_sequence_number()
        self.tape.locator.start(sys._getframe())
        with _undisturbed():
            eager.push_mode(self.tape)
            try:
                if not self._subject.is_guarded_by_caller:
                    watcher.start()
                result = self._subject.function(*args, **kwargs)
            finally:
                watcher.stop()
                self.tape.locator.stop()
                eager.pop_mode()
            watcher.check_hidden_state(state)
            try:
                self._check_nothing_changed(args, kwargs)
                if not self.complaint:
                    return self._analyse(result, first_node, watcher.runs_backward)
            except Refusal as refusal:
                self.tape.refuse(refusal)
            finally:
                state.finish()
                self._tensors.forget()
        return result

    def _check_nothing_changed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        before, now = self._arguments, _native.Arguments(self._subject.types, args, kwargs)
        objects = list(self.state.guards.objects)
        path = self.state.guards.compare(before.roots)
        pairs = zip(
            [*objects, *before.objects], [*self.state.guards.objects, *now.objects], strict=False
        )
        changed = ""
        if path is not None:
            changed = places.spell(path)
        elif now.key != before.key:
            changed = "its arguments"
        elif any(old is not new and isinstance(old, torch.Tensor) for old, new in pairs):
            changed = "which tensor an attribute or a variable holds"
        elif self._tensors.have_moved():
            changed = "a tensor's .data"
        elif not all(get() == value for get, value in self._settings.needed(False, True)):
            changed = "a setting of PyTorch"
        # A call that sets something up may well do more that it will not do again.
        if changed and self.complaint:
            self.tape.refusal = self.complaint._replace(may_pass=True)
        elif changed:
            line = (
                places.line_that_reads(path, self.state.codes)
                if path
                else places.line_of(self._subject.function)
            )
            self.tape.refusal = Complaint(f"it keeps changing {changed}", line, True)

    def _pick(self, value: Any) -> int:
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.picked)
            self.picked.append(value)
        return self._positions[id(value)]

    def _analyse(self, result: Any, first_node: int, runs_backward: bool) -> Any:
        recorder, seen = self.tape.recorder, self._tensors
        known = {id(x): x for x in (*self._arguments.objects, *self.state.guards.objects)}
        self._known = set(known)
        known.update({key: old.tensor for key, old in seen.before.items()})
        assigned = seen.with_new_grads()
        # The trace's inputs are not all known until its results have been seen.
        late: list[Any] = []
        whole = (result, [owner.grad for owner in assigned]) if assigned else result
        results = Results(whole, known, late, recorder)
        outputs, results.outputs = results.outputs, []
        differentiable = [k for k, output in enumerate(outputs) if output.grad_fn]
        region = Region([outputs[k] for k in differentiable], known, first_node)
        if any(map(eager.is_written_in_python, region.nodes)):
            seen.declare_unused()
        self.tape.blanks.finish()
        recorder.finish_forward(outputs)
        inputs = list(recorder.inputs)
        for tensor in inputs:
            self._pick(tensor)
        results.locate([self._pick(value) for value in late])
        owners = self._grad_owners(inputs, assigned, runs_backward)
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for k, tensor in enumerate(inputs):
            groups[core.storage_address(tensor)].append(k)
        shared = [group for group in groups.values() if len(group) > 1]
        self.interface = Interface(
            results,
            self._settings,
            self._generators(known),
            self.tape.effect,
            grad_inputs=[],
            grad_owners=[self._pick(owner) for owner in owners],
            grads=tensors.describe_grads(
                self._subject.types, owners, [seen.before[id(x)].grad for x in owners]
            ),
            assigned=[self._pick(owner) for owner in assigned],
            groups=shared,
            sharing=tensors.sharing(inputs, shared),
            offsets=[int(tensor.storage_offset()) for tensor in inputs],
            depends_on_offsets=self.tape.depends_on_offsets,
            new_versions=seen.with_new_versions(inputs),
            differentiable_outputs=differentiable,
            differentiable_inputs=[self._pick(tensor) for tensor in region.inputs],
        )
        self.interface.grad_inputs = [
            k for k, x in enumerate(self.picked) if id(x) not in self._known
        ]
        owner_of = seen.grad_owners
        self._wanted = [id(x if id(x) in self._known else owner_of[id(x)]) for x in self.picked]
        if not differentiable:
            return result
        self.backward = BackwardRecording(self.tape, region)
        for position, k in enumerate(differentiable):
            outputs[k] = self.backward.tap(position, outputs[k])
        self.tapped = [outputs[k] for k in differentiable]
        rebuilt = results.build(outputs, self.picked)
        return rebuilt[0] if assigned else rebuilt

    def _grad_owners(
        self, inputs: list[torch.Tensor], assigned: list[torch.Tensor], runs_backward: bool
    ) -> list[torch.Tensor]:
        seen = self._tensors
        if runs_backward and any(x.grad_fn or eager.hooks_of(x) for x in inputs):
            raise Refusal("it runs a backward pass that fires hooks or leaves the call")
        reads_grads = any(id(value) not in self._known for value in self.picked)
        if not (runs_backward or assigned or reads_grads or "grad" in self.state.names):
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

    def seal(self, irrelevant: Collection[str]) -> State:
        """The guards. They leave out attributes that no code names, if irrelevant or large."""
        state, arguments = self.state, self._arguments
        wanted = self._wanted
        if ignored := {*irrelevant, *state.guards.heavy_names} - state.names:
            leaner = self._subject.state(arguments.roots, lambda tensor: None, state, ignored)
            leaner.finish()
            if set(wanted) <= set(map(id, (*arguments.objects, *leaner.guards.objects))):
                state = leaner
        objects = [*arguments.objects, *state.guards.objects]
        positions = {id(value): k for k, value in reversed(list(enumerate(objects)))}
        can_be_captured = not (self.tape.generators or self.tape.has_checks)
        settings = self._settings.needed(self.tape.is_all_pointwise, can_be_captured)
        self.interface.picks = [positions[key] for key in wanted]
        state.guards.seal(arguments, settings, self.interface.picks)
        return state
