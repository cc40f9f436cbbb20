"""The part of autograd's graph that one eager call built.

A gradient that leaves one of its nodes may go to a target: input k, or result k, numbered ~k.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import Node

from kiln._base.errors import Refusal
from kiln._private import autograd
from kiln._symbolic.saved_copy import runs_users_python


class NeedsRewrite(Refusal):
    """See _symbolic/rewrites.py."""


def bits_of(positions: Iterable[int]) -> int:
    return sum(1 << k for k in positions)


@dataclass
class Topology:
    """What a replay must know of that graph. Sets of results and of targets are bits."""

    input_count: int
    # By result: the length of the longest chain of other results that it is computed from.
    levels: list[int]
    # By target: the results whose gradients flow to it.
    reached_by: dict[int, int]
    # Of the nodes that hold tensors, which a pass frees: the results above, and the targets below.
    holders: set[tuple[int, int]]
    has_python_nodes: bool
    _is_spent: dict[tuple[tuple[int, int], ...], bool] = field(default_factory=dict)

    @functools.cached_property
    def by_level(self) -> list[list[int]]:
        return [
            [k for k, own in enumerate(self.levels) if own == level]
            for level in range(max(self.levels, default=-1) + 1)
        ]

    def target_bits(self, targets: Iterable[int] | None) -> int:
        """None stands for all, and for any leaf that the call made for itself."""
        if targets is None:
            return -1
        return bits_of(k if k >= 0 else self.input_count + ~k for k in targets)

    def share_a_holder(self, one: tuple[int, int], other: tuple[int, int]) -> bool:
        """Each pass is the results that it is given, and the targets that it wants."""
        return any(
            all(above & given and (wanted < 0 or below & wanted) for given, wanted in (one, other))
            for above, below in self.holders
        )

    def is_spent(self, passes: Sequence[tuple[int, int]]) -> bool:
        """Says whether every further pass would need something that one of these has freed."""
        if (key := tuple(passes)) not in self._is_spent:
            freed = [
                (above, below)
                for above, below in self.holders
                if any(above & given and (wanted < 0 or below & wanted) for given, wanted in passes)
            ]
            self._is_spent[key] = all(self._is_barred(k, freed) for k in range(len(self.levels)))
        return self._is_spent[key]

    def _is_barred(self, result: int, freed: list[tuple[int, int]]) -> bool:
        barred = functools.reduce(operator.or_, (b for a, b in freed if a >> result & 1), 0)
        reached = (k for k in range(self.input_count) if self.reached_by[k] >> result & 1)
        return all(barred >> k & 1 for k in reached)


class Region:
    """`known` are the tensors from before the call, by id; and `shells` stand in for some."""

    def __init__(
        self,
        results: Sequence[torch.Tensor],
        known: Mapping[int, Any],
        first_node: int,
        shells: Mapping[int, Any],
    ) -> None:
        self.inputs: list[torch.Tensor] = []
        self.input_nodes: list[Node] = []
        # For each node, which of its gradients go to which target.
        self.nodes: dict[Node, list[tuple[int, int]]] = {}
        self.results = {(x.grad_fn, x.output_nr): k for k, x in enumerate(results)}
        # Those that some node leads to.
        self.edges: set[tuple[Node | None, int]] = set()
        self._explore(known, first_node, shells)
        # For each node that holds tensors: the results above it, the targets below, and those.
        self.saved: list[tuple[int, int, list[Any]]] = []
        self.topology = self._find_topology()

    def _explore(
        self, known: Mapping[int, Any], first_node: int, shells: Mapping[int, Any]
    ) -> None:
        inner = {
            (x.grad_fn, x.output_nr): x
            for x in known.values()
            if issubclass(type(x), torch.Tensor) and x.grad_fn
        }
        inner |= {
            (x.grad_fn, 0): known[key]
            for key, x in shells.items()
            if type(x) is torch.Tensor and x.grad_fn and key in known
        }
        positions: dict[int, int] = {}
        pending: list[Any] = [node for node, _ in self.results]
        while pending:
            node = pending.pop()
            if node in self.nodes or hasattr(node, "variable"):
                continue
            if autograd.sequence_number(node) < first_node:
                raise Refusal("its gradient flows to a tensor that Kiln cannot trace back")
            if node.name() == "CheckpointFunctionBackward":
                raise NeedsRewrite("it uses reentrant checkpointing")
            crossings = self.nodes[node] = []
            for slot, edge in enumerate(node.next_functions):
                self.edges.add(edge)
                tensor = inner.get(edge, getattr(edge[0], "variable", None))
                if tensor is not None and id(tensor) in known:
                    if positions.setdefault(id(tensor), len(self.inputs)) == len(self.inputs):
                        self.inputs.append(tensor)
                        self.input_nodes.append(edge[0])
                    crossings.append((slot, positions[id(tensor)]))
                elif edge[0] is not None:
                    pending.append(edge[0])
                    if edge in self.results:
                        crossings.append((slot, ~self.results[edge]))

    def _find_topology(self) -> Topology:
        order = sorted(self.nodes, key=autograd.sequence_number)
        topology = Topology(
            len(self.inputs),
            [],
            dict.fromkeys(range(-len(self.results), len(self.inputs)), 0),
            set(),
            any(map(runs_users_python, order)),
        )
        above: defaultdict[Any, int] = defaultdict(int)
        below: defaultdict[Any, int] = defaultdict(int)
        levels: defaultdict[Any, int] = defaultdict(int)
        for (node, _), k in self.results.items():
            above[node] |= 1 << k
        for node in reversed(order):
            for other, _ in node.next_functions:
                above[other] |= above[node]
            for _, target in self.nodes[node]:
                topology.reached_by[target] |= above[node]
        for node in order:
            below[node] = topology.target_bits({target for _, target in self.nodes[node]})
            for edge in node.next_functions:
                below[node] |= below[edge[0]]
                levels[node] = max(levels[node], levels[edge[0]] + (edge in self.results))
            if saved := autograd.saved_by(node):
                self.saved.append((above[node], below[node], saved))
                topology.holders.add((above[node], below[node]))
        topology.levels = [levels[node] for node, _ in self.results]
        return topology
