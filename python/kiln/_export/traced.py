"""Has torch.export trace a module whose Python a recording cannot follow, and records the graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim

from kiln._base.errors import KilnError
from kiln._export import nesting, recorded, trials
from kiln._export.builds import Builds
from kiln._export.graphs import Graph
from kiln._export.sizes import Point, Sizes
from kiln._export.sources import Call, ModuleSource, Source
from kiln._export.variant import CannotServe, ModelFails, Variant
from kiln._loading import structure
from kiln._private import exporting


def _write_assigned(
    buffers: list[tuple[torch.nn.Module, str, torch.Tensor]], results: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Turns each assignment to a buffer into a write, and gives results that outlast those."""
    now = [(owner, name, old, getattr(owner, name)) for owner, name, old in buffers]
    assigned = [(owner, name, old, new) for owner, name, old, new in now if new is not old]
    for _, name, old, new in assigned:
        if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise CannotServe(f"it gives the buffer {name} another shape or dtype")
    results = [x.clone() for x in results] if assigned else results
    values = [new.clone() for *_, new in assigned]
    for (owner, name, old, _), value in zip(assigned, values, strict=True):
        setattr(owner, name, old.copy_(value))
    return results


class _OnTensors(torch.nn.Module):
    """Gives only tensors and integers, since torch.export refuses objects that it does not know."""

    def __init__(self, source: ModuleSource) -> None:
        super().__init__()
        self.model, nodes = source.module, []

        def run(*inputs: torch.Tensor) -> list[Any]:
            _, args, kwargs = source.call_on(inputs)
            buffers = [
                (owner, *named)
                for owner in source.module.modules()
                for named in owner.named_buffers(recurse=False)
            ]
            encoder = nesting.Encoder(numbers_vary=True)
            nodes.append(encoder.encode(source.module(*args, **kwargs)))
            return [*_write_assigned(buffers, encoder.tensors), *encoder.numbers]

        self._run, self.result = run, nodes.pop

    def forward(self, inputs: list[torch.Tensor]) -> list[Any]:
        return self._run(*inputs)


class _Traced(Source):
    """The module as it is traced at one point."""

    graph: Graph

    def __init__(self, source: ModuleSource, sizes: Sizes, point: Point) -> None:
        super().__init__()
        self.examples, self.weights = source.examples, source.weights
        inputs, limits = source.inputs_at(point, sizes), iter(sizes.limits())
        shapes = [
            [
                Dim.STATIC if text.isdecimal() or size < 2 else Dim.AUTO(max=limit)
                for text, size, limit in zip(texts, x.shape, limits, strict=False)
            ]
            for texts, x in zip(sizes.dims, inputs, strict=True)
        ]
        module = _OnTensors(source)
        try:
            program = torch.export.export(module, (inputs,), dynamic_shapes=(shapes,))
        except (KilnError, CannotServe):
            raise
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise ModelFails(f"torch.export raises {type(error).__name__}: {first_line}") from error
        self.graph, self._result = Graph(program), module.result()
        self._has_traced_sizes = exporting.guards_of(self.graph.fake_inputs)

    def call_on(self, inputs: Sequence[torch.Tensor]) -> Call:
        return Call(self._run, (list(self.graph.stored.values()), *inputs), {})

    def _run(self, stored: list[torch.Tensor], *inputs: torch.Tensor) -> list[Any]:
        # Each comparison of a stand-in becomes a condition of the variant.
        if not self._has_traced_sizes(inputs):
            raise AssertionError("the guards of its trace do not hold for its own example")
        return self.graph.run(stored, *inputs)

    def encode(self, result: Any, encoder: nesting.Encoder) -> structure.Node:
        encoder.encode(result)
        return self._result


def make_variant(source: ModuleSource, sizes: Sizes, builds: Builds, point: Point) -> Variant:
    trace = _Traced(source, sizes, point)
    variant = recorded.make_variant(trace, sizes, builds, point)
    # Tracing takes no note of some uses of a size, such as its text, so two sizes are tried.
    least = [min(own, max(size.least, 2)) for own, size in zip(point, sizes.all, strict=True)]
    has_another = least != point and sizes.is_admitted(least, variant.domain)
    for each in [] if source.asks_in_users_code else [point] + [least] * has_another:
        trials.require_eagers_results(source, trace, sizes, each)
    return variant
