"""Computes the gradients of one backward pass through a replayed call."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kiln._autograd import derivatives, rerun, rewinding
from kiln._autograd.call import Call, is_state_as_before
from kiln._autograd.merging import Deferred, Kinship, Tensors, kinship_with
from kiln._autograd.saved import SavedByAutograd, SavedForManyPasses
from kiln._private import autograd, eager
from kiln._recording import wrappers
from kiln._recording.backward import WATCHED_TWICE, Pattern, settings_now
from kiln._recording.region import Topology, bits_of
from kiln._replay.runnables import Backward
from kiln._symbolic import rewrites


@dataclass(slots=True)
class Progress:
    """How far one backward pass has come down a call's nodes."""

    tangents: Tensors = field(default_factory=dict)
    cut: frozenset[int] = frozenset()
    # The gradients that are ready and have not been handed on, and what gives the rest.
    ready: Tensors = field(default_factory=dict)
    later: Iterator[Tensors] = field(default_factory=().__iter__)
    deferred: Deferred | None = None
    # The chain lets go of it as soon as no other pass can come.
    call: Call | None = None


class Chain:
    """What the nodes of one call share. It holds none of them, and no result."""

    __slots__ = (
        "call",
        "finished",
        "last_task",
        "numbers",
        "origin",
        "progress",
        "results",
        "saved",
        "topology",
    )
    # The lowest level's node sets these two.
    numbers: list[int]
    saved: SavedByAutograd | SavedForManyPasses

    def __init__(self, call: Call, topology: Topology) -> None:
        self.call: Call | None = call
        self.topology = topology
        # It is set for a derivative that can leave its passes to the call that it was taken of.
        self.origin: Kinship | None = None
        self.last_task = -1  # that has reached the lowest level
        self.results: dict[int, weakref.ref[torch.Tensor]] = {}
        self.progress: dict[int, Progress] = {}  # by graph task
        # The passes that did not retain the graph: the graph task, its results and its targets.
        self.finished: list[tuple[int, int, int]] = []

    def check_not_freed(self, given: int, wanted: int) -> Call:
        task, call = autograd.graph_task(), self.call
        if call is None or any(
            other != task and self.topology.share_a_holder((given, wanted), (results, targets))
            for other, results, targets in self.finished
        ):
            raise RuntimeError(
                "Trying to backward through the graph a second time (or directly access saved "
                "tensors after they have already been freed). Specify retain_graph=True if you "
                "need to backward through the graph a second time."
            )
        if not autograd.keeps_graph():
            self.finished.append((task, given, wanted))
            call.passes.has_many_passes |= self.finished[0][0] != task
        return call

    def free_after_pass(self, node: Any) -> None:
        if not autograd.keeps_graph():
            is_final = self.topology.is_spent(list(dict.fromkeys(own[1:] for own in self.finished)))
            self.saved.end_pass(node, is_final)
            self.call = None if is_final else self.call


def _program_for(call: Call, pattern: Pattern) -> Backward | None:
    for backward, guards in zip(call.compiled.plan.backwards, call.compiled.guards, strict=True):
        if backward.pattern.serves(pattern) and (
            guards is None
            or call.arguments is None
            or (
                is_state_as_before(call.snapshots, call.thread)
                and guards.check(call.arguments) is not None
            )
        ):
            return backward
    return None


def _taken_apart(
    tangents: Tensors, results: int
) -> tuple[Tensors | None, dict[int, wrappers.Wrapping]]:
    """Gives the plain tensors by their position among a program's arguments, if there are such."""
    wrappings: dict[int, wrappers.Wrapping] = {}
    if all(map(wrappers.is_ordinary, tangents.values())):
        return tangents, wrappings
    if not all(map(wrappers.can_take_apart, tangents.values())):
        return None, wrappings
    plain: dict[int, torch.Tensor] = {}
    for k, tangent in tangents.items():
        # A recording takes a copy apart too, and that may be wrapped in another way.
        wrapping, parts = wrappers.take_apart(tangent.clone())
        plain.update((k + j * results, part) for j, part in enumerate(parts))
        if wrapping:
            wrappings[k] = wrapping
    return plain, wrappings


def _saved_for(base: Any, call: Call, backward: Backward) -> list[Any] | None:
    try:
        saved: list[Any] | None = base.chain.saved.take(base, backward.saved_tensors)
    except RuntimeError:
        # Eager may not have saved that input, which running the call again will show.
        if not rewinding.changed_inputs(call):
            raise
        return None
    return saved


def _by_stage(
    call: Call, backward: Backward, given: list[Any], pattern: Pattern, tangents: Tensors
) -> Iterator[Tensors]:
    for gradients in backward.run(given):
        yield rerun.gradients_of(call, pattern, tangents) if gradients is None else gradients


def _differentiable(base: Any, call: Call, pattern: Pattern, tangents: Tensors) -> Tensors:
    chain: Chain = base.chain
    results = [x for own in chain.results.values() if (x := own()) is not None]
    if any(map(autograd.is_watched, results)):
        call.passes.give_up(WATCHED_TWICE)
    if (made := derivatives.gradients_of(call, pattern, tangents)) is None:
        return rerun.gradients_of(call, pattern, tangents)
    gradients, node = made
    if node and len(chain.topology.by_level) == 1 and type(node.chain.saved) is SavedForManyPasses:
        node.chain.origin = kinship_with(call, base, node.chain.call)
        autograd.schedule_before(node, base)
    return derivatives.tied_to_results(call, gradients, results)


def compute(
    base: Any, progress: Progress, wanted: frozenset[int] | None, is_last: bool
) -> Iterator[Tensors]:
    """Gives the targets' gradients, some at a time. `base` is the node of the lowest level."""
    chain: Chain = base.chain
    tangents, topology = progress.tangents, chain.topology
    bits = bits_of(tangents), topology.target_bits(wanted)
    call = chain.check_not_freed(*bits)
    if call.passes.interface.has_reentrant_checkpoint and not autograd.wants_every_gradient():
        raise RuntimeError(rewrites.PARTIAL_PASS)
    plain, wrappings = _taken_apart(tangents, len(topology.levels))
    pattern = Pattern(frozenset(tangents), wanted, progress.cut, settings_now(), wrappings)
    is_plain = plain is not None and not (torch.is_grad_enabled() or eager.mode_count())
    backward = _program_for(call, pattern) if is_plain else None
    saved = _saved_for(base, call, backward) if backward else None
    if is_last:
        chain.free_after_pass(base)
    if backward and plain and saved is not None:
        given = [*map(plain.get, range(call.passes.interface.tangent_count)), *chain.numbers]
        return _by_stage(call, backward, given + saved, pattern, tangents)
    if torch.is_grad_enabled():
        return iter([_differentiable(base, call, pattern, tangents)])
    return iter([rerun.gradients_of(call, pattern, tangents)])
