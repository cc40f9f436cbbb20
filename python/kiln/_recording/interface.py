"""How a replay meets its caller."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kiln._guards.settings import Settings
from kiln._recording.region import Topology
from kiln._recording.result_paths import Path
from kiln._recording.results import Results
from kiln._recording.writes import Writes


@dataclass
class Interface:
    """Positions are among the objects that the guards pick, which start with the trace's inputs."""

    results: Results
    writes: Writes
    settings: Settings
    generators: list[torch.Generator]
    # The first custom op, if it has any.
    effect: str
    checks_after_effect: bool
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
    # Each function must give that for the object at that position.
    facts: list[tuple[Callable[[Any], Any], int, Any]]
    # What autograd connects: positions among the outputs, and among the picked.
    topology: Topology
    differentiable_outputs: list[int]
    differentiable_inputs: list[int]
    # By differentiable output: how to find it in the call's result, if Kiln can.
    result_paths: list[Path | None]
    # The differentiable outputs that the call's own nodes use or have saved.
    inner_results: frozenset[int]
    # Arguments that eager lets the caller change before a backward pass, though what it saved for
    # that pass comes from them.
    unsaved_arguments: list[int]
    # Whether any argument but a tensor or a module can be changed.
    has_mutable_arguments: bool
    is_symbolic: bool
    # Whether a tensor's class has code of its own, which Kiln's work must not run.
    has_subclasses: bool
    # Eager allows only a backward pass that asks for every gradient.
    has_reentrant_checkpoint: bool
    # Where the guards pick a tensor and the input is its `.grad`.
    grad_inputs: list[int] = field(default_factory=list)
    # Where each of the picked is among the arguments' objects, followed by the state's.
    picks: list[int] = field(default_factory=list)

    @functools.cached_property
    def tangent_count(self) -> int:
        """Of each result's gradient, a program takes as many plain tensors as any result has."""
        widest = max((count for _, count in self.results.wrappings.values()), default=1)
        return widest * len(self.differentiable_outputs)

    def finish(self, outputs: list[Any], picked: list[Any]) -> Any:
        """Builds a call's result from a program's outputs, and makes the call's writes."""
        result = self.results.build(outputs, picked)
        if not (self.assigned or self.writes):
            return result
        result, grads, operands = result
        for k, grad in zip(self.assigned, grads, strict=True):
            picked[k].grad = grad
        self.writes.apply(operands)
        return result
