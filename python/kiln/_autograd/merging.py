"""Lets one backward program serve a call together with the derivatives that were taken of it.

A derivative's call computes its origin's results again. So when a pass reaches both, the
derivative's node leaves its tangents with its origin's. That adds its own, and runs the
derivative's program once. Otherwise each would go back through the whole forward by itself.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kiln._autograd.call import Call
from kiln._private import autograd

Tensors = dict[int, torch.Tensor]


class Kinship(NamedTuple):
    """`node` is the lowest of one call, and the rest relates a derivative to its origin."""

    node: Any
    # For each of the origin's results, the derivative's; and for each of the derivative's inputs,
    # the origin's.
    results: list[int]
    inputs: list[int]


def kinship_with(origin: Call, node: Any, derivative: Call) -> Kinship | None:
    """Gives None if the derivative has an input of its own, which must get its gradient in time."""
    theirs, ours = origin.passes.interface, derivative.passes.interface
    inputs = {id(origin.picked[own]): k for k, own in enumerate(theirs.differentiable_inputs)}
    results = {path: k for k, path in enumerate(ours.result_paths)}
    try:
        return Kinship(
            node,
            [results[1, k] for k in range(len(theirs.result_paths))],
            [inputs[id(derivative.picked[own])] for own in ours.differentiable_inputs],
        )
    except KeyError:
        return None


class Deferred(NamedTuple):
    """A derivative's pass, which an origin is to run. The kinship's node is the derivative's."""

    kinship: Kinship
    tangents: Tensors

    @staticmethod
    def of(node: Any, tangents: Tensors, origin: Kinship) -> "Deferred":
        return Deferred(origin._replace(node=node), tangents)

    def passed_on(self, origin: Kinship) -> "Deferred":
        node, results, inputs = self.kinship
        further = [results[k] for k in origin.results], [origin.inputs[k] for k in inputs]
        return Deferred(Kinship(node, *further), self.tangents)

    def add(self, tangents: Tensors) -> None:
        for k, tangent in tangents.items():
            own = self.kinship.results[k]
            self.tangents[own] = self.tangents[own] + tangent if own in self.tangents else tangent

    def for_origin(self, stages: Iterator[Tensors]) -> Iterator[Tensors]:
        for gradients in stages:
            yield {self.kinship.inputs[k]: gradients.pop(k) for k in list(gradients)}


def may_merge() -> bool:
    return autograd.wants_every_gradient() and not torch.is_grad_enabled()
