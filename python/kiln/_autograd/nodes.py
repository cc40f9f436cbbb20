"""Puts a replayed call into autograd's graph, as a chain of nodes.

Results that are computed from other results hang on a node above those, so each has eager's edges.
While nobody watches a result, its edge stays empty: the nodes above only hand their gradients down,
and the lowest runs one fused program. For a watched result, the node above it first computes the
gradient that it would have had, and whatever comes out of the hooks goes on from there.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kiln._autograd import rerun
from kiln._autograd.call import Call, is_state_as_before
from kiln._private import autograd, eager
from kiln._recording import wrappers
from kiln._recording.backward import Pattern, settings_now, wanted_of
from kiln._recording.region import Topology, bits_of
from kiln._replay.plan import Backward
from kiln._symbolic import rewrites

_Tensors = dict[int, torch.Tensor]
_NOT_INPUTS = 3  # among the arguments of _Level.forward


@dataclass(slots=True)
class _Progress:
    """Of one backward pass, down the chain."""

    tangents: _Tensors = field(default_factory=dict)
    cut: frozenset[int] = frozenset()


class _Chain:
    """What its nodes share. It holds none of them, and no result."""

    __slots__ = ("call", "finished", "has_saved", "progress", "results", "topology")

    def __init__(self, call: Call, topology: Topology) -> None:
        self.call: Call | None = call
        self.topology = topology
        self.results: dict[int, weakref.ref[torch.Tensor]] = {}
        self.progress: dict[int, _Progress] = {}  # by graph task
        # The passes that did not retain the graph: the graph task, its results and its targets.
        self.finished: list[tuple[int, int, int]] = []
        self.has_saved = True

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
        return call


def _program_for(call: Call, pattern: Pattern) -> Backward | None:
    for backward, guards in zip(call.compiled.plan.backwards, call.compiled.guards, strict=True):
        if backward.pattern.serves(pattern) and (
            guards is None
            or call.arguments is None
            or (is_state_as_before(call.snapshots) and guards.check(call.arguments) is not None)
        ):
            return backward
    return None


def _taken_apart(
    tangents: _Tensors, results: int
) -> tuple[_Tensors | None, dict[int, wrappers.Wrapping]]:
    """The plain tensors by their position among a program's arguments, if it can take them."""
    wrappings: dict[int, wrappers.Wrapping] = {}
    if all(map(wrappers.is_ordinary, tangents.values())):
        return tangents, wrappings
    if not all(map(wrappers.can_take_apart, tangents.values())):
        return None, wrappings
    plain = {}
    for k, tangent in tangents.items():
        # A recording takes a copy apart too, and that may be wrapped in another way.
        wrapping, parts = wrappers.take_apart(tangent.clone())
        plain.update((k + j * results, part) for j, part in enumerate(parts))
        if wrapping:
            wrappings[k] = wrapping
    return plain, wrappings


def _compute(
    base: Any, progress: _Progress, wanted: frozenset[int] | None, is_last: bool
) -> _Tensors:
    """The gradients of the targets, from those that the results have been given."""
    chain: _Chain = base.chain
    tangents, topology = progress.tangents, chain.topology
    bits = bits_of(tangents), topology.target_bits(wanted)
    call = chain.check_not_freed(*bits)
    if call.passes.interface.has_reentrant_checkpoint and not autograd.wants_every_gradient():
        raise RuntimeError(rewrites.PARTIAL_PASS)
    plain, wrappings = _taken_apart(tangents, len(topology.levels))
    pattern = Pattern(frozenset(tangents), wanted, progress.cut, settings_now(), wrappings)
    is_plain = plain is not None and not (torch.is_grad_enabled() or eager.mode_count())
    backward = _program_for(call, pattern) if is_plain else None
    if not chain.has_saved and base.saved_count:
        # Each result's backward would have to free only what no other result needs.
        call.passes.give_up("separate backward passes go through the results of one call")
        backward = None
    outputs = None
    if backward and plain:
        saved = base.saved_tensors if base.saved_count else ()
        given = [*map(plain.get, range(call.passes.interface.tangent_count)), *base.numbers, *saved]
        arguments = backward.runnable.arguments(given)
        del saved, given
        if is_last:
            base.maybe_clear_saved_tensors()
        outputs = backward.runnable.run(arguments)
    if backward and type(outputs) is list:
        gradients = wrappers.by_target(backward.gradients, outputs)
    else:
        gradients = rerun.gradients_of(call, pattern, tangents)
    if is_last:
        for k, position in enumerate(call.passes.interface.differentiable_inputs):
            if k not in gradients:
                autograd.spare_hooks_none(call.picked[position])
    if is_last and not autograd.keeps_graph():
        chain.has_saved = False
        if topology.is_last(*bits):
            chain.call = None
    return gradients


def _watched(chain: _Chain, node: Any, results: Sequence[int], given: int) -> frozenset[int]:
    """Among the results of a node, those whose gradient from other results somebody will see."""
    fed = [(slot, k) for slot, k in enumerate(results) if chain.topology.reached_by[~k] & given]
    requested = [] if not fed or autograd.wants_every_gradient() else autograd.requested_edges()
    return frozenset(
        k
        for slot, k in fed
        if autograd.has_hooks(node, slot)
        or getattr(chain.results[k](), "retains_grad", False)
        or requested is None
        or (node, slot) in requested
    )


class _Level(torch.autograd.Function):
    """Its inputs are the results of the level below, or those of the call."""

    @staticmethod
    def forward(ctx: Any, chain: _Chain, level: int, outputs: list[Any], *inputs: Any) -> Any:
        assert chain.call is not None
        interface = chain.call.passes.interface
        ctx.chain, ctx.level = chain, level
        ctx.set_materialize_grads(False)
        if level == 0:
            first = interface.results.count
            last = first + chain.call.compiled.plan.saved_numbers
            ctx.numbers, saved = outputs[first:last], outputs[last:]
            ctx.saved_count = len(saved)
            ctx.save_for_backward(*saved)
        positions = interface.differentiable_outputs
        return tuple([outputs[positions[k]].detach() for k in chain.topology.by_level[level]])

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> Any:
        chain: _Chain = ctx.chain
        task, by_level = autograd.graph_task(), chain.topology.by_level
        progress = chain.progress.pop(task, None) or _Progress()
        for k, tangent in zip(by_level[ctx.level], arrived, strict=True):
            if tangent is not None:
                progress.tangents[k] = tangent
        passed: list[Any] = [None] * len(ctx.needs_input_grad)
        if not progress.tangents:
            return tuple(passed)
        if ctx.level == 0:
            wanted = wanted_of(lambda: [node for node, _ in ctx.next_functions])
            if wanted is not None:
                wanted &= frozenset(range(chain.topology.input_count))
            for k, gradient in _compute(ctx, progress, wanted, True).items():
                passed[_NOT_INPUTS + k] = gradient
            return tuple(passed)
        chain.progress[task] = progress
        if not autograd.wants_every_gradient():  # The pass may end before the chain does.
            autograd.after_backward(lambda: chain.progress.pop(task, None))
        below, results = ctx.next_functions[0][0], by_level[ctx.level - 1]
        if watched := _watched(chain, below, results, bits_of(progress.tangents)):
            progress.cut |= watched
            gradients = _compute_for_watchers(below, progress, watched)
            passed[_NOT_INPUTS:] = [gradients.get(~k) if k in watched else None for k in results]
        return tuple(passed)


def _compute_for_watchers(node: Any, progress: _Progress, watched: frozenset[int]) -> _Tensors:
    while node.level:
        node = node.next_functions[0][0]
    if node.chain.call and node.chain.topology.has_python_nodes:
        # The last program goes through the same nodes again, and their code may count that.
        node.chain.call.passes.give_up("a result that others are computed from is watched")
    return _compute(node, progress, frozenset(~k for k in watched), False)


_apply = autograd.direct_apply(_Level)
autograd.note_hooks(_Level)
eager.hide_from_dynamo(_Level.backward.__code__)


def connect(call: Call, outputs: list[Any]) -> None:
    """Replaces the differentiable ones among the outputs of the call's forward program."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return connect(call, outputs)
    interface, picked = call.passes.interface, call.picked
    call.versions = list(map(eager.version_of, picked[: len(interface.offsets)]))
    chain, by_level = _Chain(call, interface.topology), interface.topology.by_level
    # A result may require grad only through a leaf that the call made for itself.
    below = [picked[k] for k in interface.differentiable_inputs] or [
        torch.empty(0, requires_grad=True)
    ]
    for level, results in enumerate(by_level):
        below = _apply(chain, level, outputs, *below)
        for k, result in zip(results, below, strict=True):
            outputs[interface.differentiable_outputs[k]] = result
            if level + 1 < len(by_level):
                chain.results[k] = weakref.ref(result)
    return None
