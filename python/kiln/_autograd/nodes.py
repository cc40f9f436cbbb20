"""Puts a replayed call into autograd's graph, as a chain of nodes.

Results that are computed from other results hang on a node above those, so each has eager's edges.
While nobody watches a result, its edge stays empty: the nodes above only hand their gradients down,
and the lowest level runs one fused program. For a watched result, the node above it first computes
the gradient that it would have had, and whatever comes out of the hooks goes on from there.

Under DistributedDataParallel that program has stages, and the chain goes on below the lowest level,
with a node for each later stage. Autograd hands each node's gradients over before it runs the next.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from kiln._autograd.call import Call
from kiln._autograd.derivatives import lowest_node
from kiln._autograd.gradients import Chain, Progress, compute
from kiln._autograd.merging import Deferred, Tensors, may_merge
from kiln._autograd.saved import SavedByAutograd, SavedForManyPasses
from kiln._private import autograd, eager
from kiln._recording.backward import wanted_of
from kiln._recording.region import bits_of

_NOT_INPUTS = 3  # among the arguments of either node's `forward`


def _watched(chain: Chain, node: Any, results: Sequence[int], given: int) -> frozenset[int]:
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


def _keep(chain: Chain, progress: Progress) -> None:
    task = autograd.graph_task()
    chain.progress[task] = progress
    if not autograd.wants_every_gradient():  # The pass may end before the chain does.
        autograd.after_backward(lambda: chain.progress.pop(task, None))


def _input_nodes(node: Any) -> list[Any]:
    """Gives the node that each of the call's inputs has, from that of the first stage."""
    found: dict[int, Any] = {}
    while True:
        below = [other for other, _ in node.next_functions]
        found.update(zip(node.inputs, below, strict=False))
        if not node.has_next:
            return [found[k] for k in sorted(found)]
        node = below[-1]


def _hand_over(node: Any, progress: Progress) -> tuple[Any, ...]:
    """Runs the pass for as far as this node's inputs need, and gives what the node returns."""
    ready, inputs = progress.ready, node.inputs
    runs_to_end = not (node.has_next and autograd.wants_every_gradient())
    while runs_to_end or not all(k in ready for k in inputs):
        if (gradients := next(progress.later, None)) is None:
            break
        # Autograd takes a gradient over only if nothing else holds it.
        ready |= gradients
        gradients.clear()
    passed = [ready.pop(k, None) for k in inputs]
    if call := progress.call:
        for k, gradient in zip(inputs, passed, strict=True):
            if gradient is None:
                autograd.spare_hooks_none(
                    call.picked[call.passes.interface.differentiable_inputs[k]]
                )
    if node.has_next:
        _keep(node.chain, progress)
        # Its device tells autograd which thread and stream the next node needs.
        passed.append(torch.empty(0, device=node.device))
    return (None,) * _NOT_INPUTS + tuple(passed or [None])


def _defer(node: Any, progress: Progress) -> bool:
    """Leaves the pass to the call that this one is a derivative of, if that is yet to run."""
    origin, task = node.chain.origin, autograd.graph_task()
    if origin is None or progress.cut or not may_merge():
        return False
    theirs: Chain = origin.node.chain
    if (
        theirs.last_task == task
        or task in theirs.progress
        or not autograd.will_execute(origin.node)
    ):
        return False
    own = progress.deferred
    deferred = own.passed_on(origin) if own else Deferred.of(node, progress.tangents, origin)
    theirs.progress[task] = Progress(deferred=deferred)
    return True


def _begin_lowest(node: Any, progress: Progress) -> bool:
    """Says whether the node has gradients to hand over, which `progress` then gives."""
    chain: Chain = node.chain
    chain.last_task, progress.call, deferred = autograd.graph_task(), chain.call, progress.deferred
    if deferred and progress.tangents:
        chain.check_not_freed(bits_of(progress.tangents), -1)
        chain.free_after_pass(node)
        deferred.add(progress.tangents)
    if not (deferred or progress.tangents) or _defer(node, progress):
        return False
    if deferred:
        stages = compute(deferred.kinship.node, Progress(deferred.tangents), None, True)
        progress.later = deferred.for_origin(stages)
    else:
        progress.later = compute(node, progress, wanted_of(lambda: _input_nodes(node)), True)
    return True


def _note_inputs(node: Any, chain: Chain, stage: int) -> None:
    assert chain.call is not None
    stages, picked = chain.call.compiled.stages, chain.call.picked
    positions = chain.call.passes.interface.differentiable_inputs
    node.chain, node.has_next = chain, stage + 1 < len(stages)
    node.inputs = stages[stage]
    if node.has_next:
        node.device = picked[positions[stages[stage + 1][0]]].device


class _LaterStage(torch.autograd.Function):
    """Its inputs are some of the call's, and then the result of the next stage's node."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, stage: int, device: torch.device, *inputs: Any) -> Any:
        _note_inputs(ctx, chain, stage)
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, _link: Any) -> Any:
        progress = ctx.chain.progress.pop(autograd.graph_task(), None)
        return _hand_over(ctx, progress) if progress else (None,) * len(ctx.needs_input_grad)


class _Level(torch.autograd.Function):
    """Its inputs are the results of the level below, or else as for a later stage."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, level: int, outputs: list[Any], *inputs: Any) -> Any:
        assert chain.call is not None
        passes = chain.call.passes
        ctx.chain, ctx.level = chain, level
        ctx.set_materialize_grads(False)
        if level == 0:
            _note_inputs(ctx, chain, 0)
            first = passes.interface.results.count
            last = first + chain.call.compiled.plan.saved_numbers
            is_own = passes.has_many_passes and autograd.saved_tensor_hooks() is None
            chain.saved = (SavedForManyPasses if is_own else SavedByAutograd)(ctx, outputs[last:])
            chain.numbers = outputs[first:last]
        positions = passes.interface.differentiable_outputs
        return tuple([outputs[positions[k]].detach() for k in chain.topology.by_level[level]])

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> Any:
        chain: Chain = ctx.chain
        by_level = chain.topology.by_level
        progress = chain.progress.pop(autograd.graph_task(), None) or Progress()
        for k, tangent in zip(by_level[ctx.level], arrived, strict=True):
            if tangent is not None:
                progress.tangents[k] = tangent
        if ctx.level == 0 and _begin_lowest(ctx, progress):
            return _hand_over(ctx, progress)
        if ctx.level == 0 or not progress.tangents:
            return (None,) * len(ctx.needs_input_grad)
        _keep(chain, progress)
        below, results = ctx.next_functions[0][0], by_level[ctx.level - 1]
        gradients: Tensors = {}
        if watched := _watched(chain, below, results, bits_of(progress.tangents)):
            progress.cut |= watched
            gradients = _compute_for_watchers(below, progress, watched)
        passed = [gradients.get(~k) if k in watched else None for k in results]
        return (None,) * _NOT_INPUTS + tuple(passed)


def _compute_for_watchers(node: Any, progress: Progress, watched: frozenset[int]) -> Tensors:
    node = lowest_node(node)
    if node.chain.call and node.chain.topology.has_python_nodes:
        # The last program goes through the same nodes again, and their code may count that.
        node.chain.call.passes.give_up("a result that others are computed from is watched")
    stages = compute(node, progress, frozenset(~k for k in watched), False)
    return {k: gradient for some in stages for k, gradient in some.items()}


_apply, _apply_later_stage = map(autograd.direct_apply, (_Level, _LaterStage))
autograd.note_hooks(_Level)
eager.hide_from_dynamo(_Level.backward.__code__)
eager.hide_from_dynamo(_LaterStage.backward.__code__)


def connect(call: Call, outputs: list[Any]) -> None:
    """Replaces the differentiable ones among the outputs of the call's forward program."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return connect(call, outputs)
    interface, picked, stages = call.passes.interface, call.picked, call.compiled.stages
    call.versions = eager.versions_of(picked[: len(interface.offsets)])
    chain, by_level = Chain(call, interface.topology), interface.topology.by_level
    below: Sequence[torch.Tensor] = ()
    for stage in reversed(range(len(stages))):
        below = [*(picked[interface.differentiable_inputs[k]] for k in stages[stage]), *below]
        if stage:
            below = [_apply_later_stage(chain, stage, below[0].device, *below)]
    # A result may require grad only through a leaf that the call made for itself.
    below = below or [torch.empty(0, requires_grad=True)]
    for level, results in enumerate(by_level):
        below = _apply(chain, level, outputs, *below)
        for k, result in zip(results, below, strict=True):
            outputs[interface.differentiable_outputs[k]] = result
            if k in interface.inner_results:
                chain.results[k] = weakref.ref(result)
    return None
