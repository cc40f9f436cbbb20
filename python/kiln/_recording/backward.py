"""Records a backward pass through a region.

The user's own is recorded, as an extra one would fire hooks twice. A hook on each node turns the
tape on. Autograd restores the thread's modes after each node, so nothing else is recorded.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from kiln import _native
from kiln._base.errors import Refusal
from kiln._private import autograd, eager, settings
from kiln._recording import wrappers
from kiln._recording.region import Region, bits_of
from kiln._recording.tape import Tape
from kiln._recording.tape_mode import TapeMode
from kiln._symbolic.stand_ins import StandIns

WATCHED_TWICE = "it is differentiated again, and the gradient of a result that it uses is watched"


class Pattern(NamedTuple):
    """What a backward pass is given and asked for."""

    given: frozenset[int]  # results
    wanted: frozenset[int] | None  # targets; None for all the inputs
    # The results at which gradients from other results stop, since the caller handles those.
    cut: frozenset[int]
    settings: tuple[Any, ...]
    # By result, for the gradients that are of a subclass.
    wrappings: Mapping[int, wrappers.Wrapping] = {}

    def serves(self, other: "Pattern") -> bool:
        if self.wanted is None:
            has_enough = other.wanted is None or min(other.wanted, default=0) >= 0
        else:
            has_enough = other.wanted is not None and other.wanted <= self.wanted
        return has_enough and self.given == other.given and self[2:] == other[2:]


def settings_now() -> tuple[Any, ...]:
    return settings.is_any_autocast_enabled(), settings.read_all()


def wanted_of(nodes: Callable[[], Sequence[Node | None]]) -> frozenset[int] | None:
    if autograd.wants_every_gradient():
        return None
    wanted = [autograd.will_execute(node) for node in nodes()]
    return None if all(wanted) else frozenset(k for k, is_wanted in enumerate(wanted) if is_wanted)


class _NodeScope(TapeMode):
    """The tape, with stand-ins in place, for one node. It ends when autograd drops it, as that
    does after an error too."""

    def __init__(self, tape: Tape, stand_ins: StandIns, visible: list[torch.Tensor]) -> None:
        super().__init__(tape)
        self._undoers: list[Callable[[], object]] = [
            functools.partial(stand_ins.shells.show_values, visible)
        ]
        for make, undo in stand_ins.in_place():
            make()
            self._undoers.append(undo)
        stand_ins.shells.show_symbols(visible)

    def __del__(self) -> None:
        for undo in reversed(self._undoers):
            undo()


class BackwardRecording:
    """Of the first pass through a region. Only the region's graph keeps it alive."""

    def __init__(
        self,
        tape: Tape,
        region: Region,
        outputs: Sequence[torch.Tensor],
        stand_ins: StandIns | None,
        tangent_count: int,
    ) -> None:
        self.tape, self._topology, self._stand_ins = tape, region.topology, stand_ins
        # The shells that the caller can reach, which show symbols only while a node runs.
        self.visible: list[weakref.ref[torch.Tensor]] = []
        self.has_begun = self._is_differentiated_again = False
        # A replay cannot show these results the gradients that come from a second derivative.
        self.inner_results: list[weakref.ref[torch.Tensor]] = []
        self.on_watched_twice: Callable[[], None] = lambda: None
        # Told of the pass and of the targets that got gradients, or of None under create_graph.
        self.on_finish: Callable[[Pattern | None, wrappers.Gradients], None] = lambda *_: None
        self.on_begin: Callable[[], None] = lambda: None
        self.on_node: Callable[[], None] = lambda: None
        # By result, if its sizes vary.
        self._geometries = [stand_ins and stand_ins.shells.known_geometry(x) for x in outputs]
        self._task: int | None = None  # while recording
        self._given: set[int] = set()
        self._tangent_count, self._wrappings = tangent_count, dict[int, wrappers.Wrapping]()
        # The gradients that are of a subclass, and how many plain tensors they have had so far.
        self._wrapped: list[wrappers.WrappedGradient] = []
        self._inner_count = 0
        self._input_nodes = region.input_nodes
        # Set while a pass is run on a replay's behalf, with the gradients that it is run for.
        self._pattern: Pattern | None = None
        self._diverted: dict[int, torch.Tensor] = {}
        # By result: the gradients that reach it from other results, and those and their sums.
        self._parts: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        self._sums: defaultdict[int, dict[int, torch.Tensor]] = defaultdict(dict)
        results: defaultdict[Any, list[tuple[int, int]]] = defaultdict(list)
        for (node, slot), k in region.results.items():
            results[node].append((slot, k))
        for node, crossings in region.nodes.items():
            own = results.get(node)
            node.register_prehook(functools.partial(self._receive, own) if own else self._enter)
            if own and stand_ins:
                node.register_prehook(self._resume)
            if crossings:
                node.register_hook(functools.partial(self._leave, crossings))
            if crossings and stand_ins:
                node.register_hook(self._resume)

    def divert(self, pattern: Pattern, run: Callable[[], object]) -> dict[int, torch.Tensor]:
        """Runs a pass in which the targets get no gradients, and gives those instead."""
        self._pattern = pattern
        try:
            run()
            return self._diverted
        finally:
            self._pattern, self._diverted = None, {}

    def is_over(self) -> bool:
        """A node may run a pass of its own, which is part of this one."""
        return self._task is None or autograd.graph_task() < 0

    def is_under_way(self) -> bool:
        return not self._is_elsewhere()

    def _is_elsewhere(self) -> bool:
        return self._task != autograd.graph_task()

    def _begin(self) -> None:
        self.has_begun = True
        nodes, self._input_nodes = self._input_nodes, []
        if torch.is_grad_enabled():
            self._is_differentiated_again = True
            self.on_finish(None, [])
        elif not any(is_on() for is_on in settings.INTERPOSERS):
            self.on_begin()
            self._task = autograd.graph_task()
            self.tape.begin_backward(self._note_sum)
            if self._stand_ins:
                shells, visible = self._stand_ins.shells, {id(own()) for own in self.visible}
                shells.show_symbols(x for x in shells.alive() if id(x) not in visible)
            wanted = wanted_of(lambda: nodes)
            pattern = self._pattern or Pattern(frozenset(), wanted, frozenset(), settings_now())
            autograd.after_backward(functools.partial(self._finish, pattern))

    def _note_sum(self, a: Any, b: Any, total: torch.Tensor) -> None:
        for known in self._sums.values():
            if id(a) in known and id(b) in known:
                known[id(total)] = total

    def _receive(self, results: list[tuple[int, int]], gradients: Sequence[Any]) -> Any:
        arrived = [(slot, k) for slot, k in results if gradients[slot] is not None]
        if arrived and not self.has_begun:
            self._begin()
        if self._is_differentiated_again and any(
            (x := own()) is not None and autograd.is_watched(x) for own in self.inner_results
        ):
            self.on_watched_twice()
        if not all(wrappers.can_take_apart(gradients[slot]) for slot, _ in arrived):
            self._task = None
        if self._is_elsewhere():
            return None
        self._enter()
        passed = list(gradients)
        for slot, k in arrived:
            parts, sums = self._parts.pop(k, []), self._sums.pop(k, {})
            if id(gradients[slot]) not in sums:
                passed[slot] = self._with_tangent(k, gradients[slot], parts)
            elif self._stand_ins:
                # Autograd has added up plain copies.
                passed[slot] = functools.reduce(torch.add, parts)
        return self._in_place_of_gradients(passed)

    def _in_place_of_gradients(self, passed: list[Any]) -> tuple[Any, ...]:
        """Autograd compares the sizes of what a hook returns, which must not pin them."""
        if self._stand_ins:
            self._stand_ins.following.stop()
        return tuple(passed)

    def _resume(self, *_: Any) -> None:
        if self._stand_ins and self.is_under_way():
            self._stand_ins.following.start()

    def _with_tangent(self, k: int, total: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
        """In the trace, the caller's share plus the parts. Its values are those that came."""
        self._given.add(k)
        with self.tape.paused():
            # Any later gradient can be copied into a dense one with memory of its own.
            tangent = total.clone()
        wrapping, plain = wrappers.take_apart(tangent)
        slots = range(k, self._tangent_count, len(self._geometries))
        if wrapping:
            self._wrappings[k] = wrapping
            if self._stand_ins or len(plain) > len(slots):
                self.tape.refuse(Refusal(f"it gets a {type(tangent).__name__} as a gradient"))
        elif self._stand_ins and (geometry := self._geometries[k]):
            self._stand_ins.shells.add(tangent, geometry.like(tangent.stride()))
            self._stand_ins.shells.show_symbols([tangent])
        for slot, part in zip(slots, plain, strict=False):
            self.tape.tell(self.tape.recorder.add_outsider, part, _native.Provenance.TANGENT, slot)
        if not parts:
            return tangent
        whole: torch.Tensor = functools.reduce(torch.add, parts, tangent)
        with self.tape.paused():
            whole.copy_(total)
        return whole

    def _enter(self, _gradients: Any = None) -> None:
        if not self._is_elsewhere():
            mode = TapeMode(self.tape)
            if self._stand_ins:
                # After a refusal, no tensor shows symbols any more.
                alive = () if self.tape.refusal else (own() for own in self.visible)
                visible = [x for x in alive if x is not None]
                mode = _NodeScope(self.tape, self._stand_ins, visible)
            eager.push_mode(mode)
            self.on_node()

    def _leave(
        self, crossings: list[tuple[int, int]], gradients: Sequence[Any], _given: Any
    ) -> Any:
        passed, pattern, is_recording = list(gradients), self._pattern, not self._is_elsewhere()
        for slot, target in crossings:
            if (part := gradients[slot]) is None:
                continue
            # It goes on to hooks and nodes that know nothing of symbols.
            plain = passed[slot] = (
                self._stand_ins.shells.plain_copy(part) if self._stand_ins else part
            )
            if target < 0 and not (pattern and ~target in pattern.cut):
                if is_recording:
                    self._parts[~target].append(part)
                    self._sums[~target][id(plain)] = plain
                continue
            if pattern:
                passed[slot] = None
                if target < 0 if pattern.wanted is None else target not in pattern.wanted:
                    continue
                with self.tape.paused():
                    total = self._diverted.get(target)
                    self._diverted[target] = plain if total is None else total + plain
            if is_recording:
                self.tape.tell(self._add_gradient, target, part)
        return self._in_place_of_gradients(passed) if pattern or self._stand_ins else None

    def _add_gradient(self, target: int, gradient: torch.Tensor) -> None:
        if not eager.dispatches_itself(gradient):
            self.tape.recorder.add_gradient(target, gradient)
            return
        if self._stand_ins:
            raise Refusal(f"it gives a {type(gradient).__name__} as a gradient")
        with self.tape.paused():
            wrapping, plain = wrappers.take_apart_for_replay(gradient)
        self._wrapped.append(wrappers.WrappedGradient(target, wrapping))
        for part in plain:
            self.tape.recorder.add_gradient(wrappers.FIRST_INNER_TARGET + self._inner_count, part)
            self._inner_count += 1

    def _finish(self, pattern: Pattern) -> None:
        self._parts.clear()
        self._sums.clear()
        self.tape.on_sum = None
        if self._stand_ins:
            self._stand_ins.shells.show_values(self._stand_ins.shells.alive())
        if self._task is None:
            return
        self._task = None
        if self.tape.has_checks:
            self.tape.refuse(Refusal("its backward pass depends on a tensor's data"))
        self.tape.tell(self.tape.blanks.finish)
        targets = self.tape.tell(self.tape.recorder.finish_backward)
        if self._pattern is None:
            pattern = pattern._replace(given=frozenset(self._given))
        pattern = pattern._replace(wrappings=self._wrappings)
        if pattern.wanted is not None and min(pattern.wanted, default=0) >= 0:
            # Autograd does not say whether it wanted those that it could not reach.
            given, count = bits_of(pattern.given), self._topology.input_count
            wanted = pattern.wanted.union(
                k for k in range(count) if not self._topology.reached_by[k] & given
            )
            pattern = pattern._replace(wanted=wanted if len(wanted) < count else None)
        plain_targets = [k for k in targets or () if k < wrappers.FIRST_INNER_TARGET]
        self.on_finish(pattern, [*plain_targets, *self._wrapped])


for _method in (
    _NodeScope.__del__,
    BackwardRecording._receive,
    BackwardRecording._enter,
    BackwardRecording._resume,
    BackwardRecording._leave,
    BackwardRecording._finish,
):
    eager.hide_from_dynamo(_method.__code__)
