"""Runs an FX graph of ATen calls in PyTorch, where this machine cannot build its kernels."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule

from kiln._base import stats
from kiln._private import core, tracing


class UncompiledGraph:
    """`reordered` names the inputs that a compiled forward has saved in an order of its own."""

    def __init__(self, module: GraphModule, reordered: Collection[str]) -> None:
        module.recompile()
        self._module = module
        self._traced_orders = {
            k: _memory_order(node.meta["val"])
            for k, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if node.name in reordered
        }

    def __call__(self, arguments: list[Any]) -> Any:
        stats.count("eager_runs")
        given = arguments.copy()
        arguments.clear()
        with core.below_autograd():
            # The graph's views hold only for the strides that it was traced with.
            for k, order in self._traced_orders.items():
                x = given[k]
                given[k] = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
                given[k].copy_(x)
            return self._module.forward(*given)

    def result_order(self, _position: int) -> list[int]:
        return []


def _memory_order(example: torch.Tensor) -> list[int]:
    _, strides = tracing.example_geometry(example)
    return sorted(range(example.ndim), key=lambda dim: -strides[dim])
