"""The part of autograd's graph that one eager call built, and the backward pass through it.

The user's own backward is recorded, as an extra one would fire hooks twice. A tap on each result
shows the gradient that arrives, and a hook on each node turns the tape on. Autograd restores the
thread's modes after each node, so nothing outside the region is recorded.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from kiln import _native
from kiln._base.errors import Refusal
from kiln._private import core, eager
from kiln._recording.tape import Tape


class Pattern(NamedTuple):
    """What a backward pass is given and asked for, by position among results and among inputs."""

    given: frozenset[int]
    wanted: frozenset[int] | None  # None for all
    autocasts: bool

    def serves(self, other: "Pattern") -> bool:
        has_enough = self.wanted is None or (
            other.wanted is not None and other.wanted <= self.wanted
        )
        return has_enough and (self.given, self.autocasts) == (other.given, other.autocasts)


def wanted_of(nodes: Callable[[], Sequence[Node | None]]) -> frozenset[int] | None:
    if eager.wants_every_gradient():
        return None
    wanted = [eager.will_execute(node) for node in nodes()]
    return None if all(wanted) else frozenset(k for k, is_wanted in enumerate(wanted) if is_wanted)


def is_ordinary(gradient: torch.Tensor) -> bool:
    return (
        type(gradient) is torch.Tensor
        and eager.has_storage(gradient)
        and core.is_plain_tensor(gradient)
    )


class Region:
    """`known` are the tensors from before the call, by id."""

    def __init__(
        self, results: Sequence[torch.Tensor], known: Mapping[int, Any], first_node: int
    ) -> None:
        self.inputs: list[torch.Tensor] = []
        self.input_nodes: list[Node] = []
        # For each node, which of its gradients go to which input.
        self.nodes: dict[Node, list[tuple[int, int]]] = {}
        inner = {
            (x.grad_fn, x.output_nr): x
            for x in known.values()
            if isinstance(x, torch.Tensor) and x.grad_fn
        }
        positions: dict[int, int] = {}
        pending: list[Any] = [result.grad_fn for result in results]
        while pending:
            node = pending.pop()
            if node in self.nodes or hasattr(node, "variable"):
                continue
            if eager.sequence_number(node) < first_node:
                raise Refusal("its gradient flows to a tensor that Kiln cannot trace back")
            if node.name() == "CheckpointFunctionBackward":
                raise Refusal("it uses reentrant checkpointing")
            crossings = self.nodes[node] = []
            for slot, edge in enumerate(node.next_functions):
                tensor = inner.get(edge, getattr(edge[0], "variable", None))
                if tensor is not None and id(tensor) in known:
                    if positions.setdefault(id(tensor), len(self.inputs)) == len(self.inputs):
                        self.inputs.append(tensor)
                        self.input_nodes.append(edge[0])
                    crossings.append((slot, positions[id(tensor)]))
                elif edge[0] is not None:
                    pending.append(edge[0])
        self.reached_by = self._find_reach(results)

    def _find_reach(self, results: Sequence[torch.Tensor]) -> list[int]:
        """For each input, a bit for each result whose gradient can flow to it."""
        if len(results) < 2:
            return [1] * len(self.inputs)
        bits: defaultdict[Any, int] = defaultdict(int)
        for k, result in enumerate(results):
            bits[result.grad_fn] |= 1 << k
        reached_by = [0] * len(self.inputs)
        for node in sorted(self.nodes, key=eager.sequence_number, reverse=True):
            for other, _ in node.next_functions:
                bits[other] |= bits[node]
            for _, position in self.nodes[node]:
                reached_by[position] |= bits[node]
        return reached_by


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, receive: Callable[[Any], Any], result: torch.Tensor) -> torch.Tensor:
        ctx.receive = receive
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, gradient if gradient is None else ctx.receive(gradient)


class BackwardRecording:
    """Of the first pass through a region. Only the region's graph keeps it alive."""

    def __init__(self, tape: Tape, region: Region) -> None:
        self.tape = tape
        self.has_begun = False
        # Told of the pass and of the inputs that got gradients, or of None if it is differentiated.
        self.on_finish: Callable[[Pattern | None, list[int]], None] = lambda pattern, inputs: None
        self.on_node: Callable[[], None] = lambda: None
        # If set, this collects the inputs' gradients, and the inputs themselves get none.
        self.diverted: dict[int, torch.Tensor] | None = None
        self._task: int | None = None  # while recording
        self._given: set[int] = set()
        self._input_nodes, self._reached_by = region.input_nodes, region.reached_by
        for node, crossings in region.nodes.items():
            node.register_prehook(self._enter)
            if crossings:
                node.register_hook(functools.partial(self._leave, crossings))

    def tap(self, position: int, result: torch.Tensor) -> torch.Tensor:
        tapped: torch.Tensor = _Tap.apply(functools.partial(self._receive, position), result)
        return tapped

    def has_ended(self) -> bool:
        return self._task != eager.graph_task()

    def _begin(self) -> None:
        self.has_begun = True
        nodes, self._input_nodes = self._input_nodes, []
        if torch.is_grad_enabled():
            self.on_finish(None, [])
        elif not any(is_on() for is_on in eager.INTERPOSERS):
            self._task = eager.graph_task()
            self.tape.has_checks, self.tape.effect = False, ""
            pattern = Pattern(
                frozenset(), wanted_of(lambda: nodes), eager.is_any_autocast_enabled()
            )
            eager.after_backward(functools.partial(self._finish, pattern))

    def _receive(self, position: int, gradient: torch.Tensor) -> torch.Tensor:
        if not self.has_begun:
            self._begin()
        if not is_ordinary(gradient):
            self._task = None
        if self.has_ended():
            return gradient
        # Any later gradient can be copied into a dense one with memory of its own.
        gradient = gradient.clone()
        self._given.add(position)
        self.tape.tell(self.tape.recorder.add_outsider, gradient, _native.Origin.TANGENT, position)
        self._enter()
        return gradient

    def _enter(self, _gradients: Any = None) -> None:
        if not self.has_ended():
            eager.push_mode(self.tape)
            self.on_node()

    def _leave(
        self, crossings: list[tuple[int, int]], gradients: Sequence[Any], _given: Any
    ) -> Any:
        passed = list(gradients)
        for slot, position in crossings:
            part = gradients[slot]
            if part is not None and not self.has_ended():
                self.tape.tell(self.tape.recorder.add_gradient, position, part)
            if part is not None and self.diverted is not None:
                with self.tape.paused():
                    total = self.diverted.get(position)
                    self.diverted[position], passed[slot] = (
                        part if total is None else total + part,
                        None,
                    )
        return None if self.diverted is None else tuple(passed)

    def _finish(self, pattern: Pattern) -> None:
        if self._task is None:
            return
        self._task = None
        if self.tape.has_checks:
            self.tape.refuse(Refusal("its backward pass depends on a tensor's data"))
        self.tape.tell(self.tape.blanks.finish)
        inputs = self.tape.tell(self.tape.recorder.finish_backward)
        if pattern.wanted is not None:
            # Autograd does not say whether it wanted those that it could not reach.
            given = sum(1 << k for k in self._given)
            wanted = pattern.wanted | {
                k for k, bits in enumerate(self._reached_by) if not bits & given
            }
            pattern = pattern._replace(
                wanted=wanted if len(wanted) < len(self._reached_by) else None
            )
        self.on_finish(pattern._replace(given=frozenset(self._given)), inputs or [])


for _method in (
    _Tap.backward,
    BackwardRecording._enter,
    BackwardRecording._leave,
    BackwardRecording._finish,
):
    eager.hide_from_dynamo(_method.__code__)
