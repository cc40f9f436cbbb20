"""Keeps a backward pass within the nodes that one call has made."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from kiln._private import autograd
from kiln._private.settings import Change
from kiln._recording.region import Region


def _lies_behind(ends: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> bool:
    """Says whether any of the inputs was computed from one of the ends."""
    leaves, nodes = set(map(id, ends)), {x.grad_fn for x in ends}
    pending = [node for x in inputs if x.grad_fn for node, _ in x.grad_fn.next_functions]
    seen: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if node in nodes or id(getattr(node, "variable", None)) in leaves:
                return True
            seen.add(node)
            pending += [other for other, _ in node.next_functions]
    return False


class Boundary:
    """The caller's own pass goes on from the inputs, so nothing there may see this one.

    Autograd would go on through one input to reach another, and would fill a retained `.grad`. Only
    then are the gradients taken from the nodes that make them, since that pins symbolic sizes.
    """

    def __init__(
        self,
        roots: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        wanted: Sequence[int],
        first_node: int,
    ) -> None:
        self.ends = tuple(inputs[k] for k in wanted)
        self._inputs, self._handles = inputs, list[Any]()
        self._sums: dict[int, torch.Tensor] = {}
        self._region = None
        if any(x.retains_grad for x in self.ends) or _lies_behind(self.ends, inputs):
            self._region = Region(roots, {id(x): x for x in inputs}, first_node, {})

    def changes(self) -> list[Change]:
        return [*autograd.hooks_set_aside(self._inputs), (self._divert, self._release)]

    def _divert(self) -> None:
        for node, crossings in self._region.nodes.items() if self._region else ():
            if own := [(slot, target) for slot, target in crossings if target >= 0]:
                self._handles.append(node.register_hook(functools.partial(self._take, own)))

    def _release(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _take(self, crossings: list[tuple[int, int]], parts: Sequence[Any], _given: Any) -> Any:
        assert self._region is not None
        passed = list(parts)
        for slot, target in crossings:
            key, part, passed[slot] = id(self._region.inputs[target]), parts[slot], None
            if part is not None:
                self._sums[key] = self._sums[key] + part if key in self._sums else part
        return tuple(passed)

    def gradients(self, arrived: tuple[Any, ...]) -> tuple[torch.Tensor | None, ...]:
        """`arrived` is what autograd has returned."""
        return tuple(self._sums.get(id(x)) for x in self.ends) if self._region else arrived
