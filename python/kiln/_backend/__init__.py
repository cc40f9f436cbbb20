"""The back end of torch.compile."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from kiln import _native
from kiln._base import places, stats
from kiln._base.journal import Journal
from kiln._base.options import parse_options
from kiln._dispatch.recorded_graph import RecordedGraph
from kiln._fx import aot
from kiln._private import core, tracing
from kiln._programs import host
from kiln._programs.compiler import ProgramCompiler


def _is_static_and_plain(example: Any) -> bool:
    if isinstance(example, list | tuple):
        return all(map(_is_static_and_plain, example))
    if not isinstance(example, torch.Tensor):
        return not isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)
    return (
        example.device.type in ("cpu", "cuda")
        and core.is_plain_tensor(example)
        and all(isinstance(size, int) for size in example.shape)
    )


def _can_be_recorded(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Run eagerly, a higher-order op would show one branch only, or redraw what it checkpoints."""
    return (
        torch.version.hip is None
        and all(type(value) in host.TENSOR_TYPES for value in inputs)
        and all(
            _is_static_and_plain(node.meta.get("example_value"))
            and not tracing.needs_tracing(node.target)
            for node in module.graph.nodes
        )
    )


class Backend:
    def __init__(
        self,
        native: _native.Compiler = stats.compiler,
        records: bool = True,
        journal: Journal | None = None,
    ) -> None:
        self.__name__ = "kiln"
        self._native = native
        self._records = records
        self._journal = journal

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        journal = self._journal or Journal()
        if failure := tracing.failed_guard():
            reason, line, code = failure
            place = line if line and places.is_the_users(line) else places.line_of_code(code)
            journal.note("Dynamo traces a function again", reason, place)
        if cause := tracing.graph_break(module):
            journal.note("Dynamo breaks a graph", *cause)
        compiler = ProgramCompiler(
            parse_options(mode, options or {}),
            self._native,
            journal,
            may_run_eagerly=not tracing.wants_full_graph(),
        )
        trace = functools.partial(aot.compile_traced, compiler, module)
        if not (self._records and _can_be_recorded(module, inputs)):
            return trace(inputs)
        return RecordedGraph(module.forward, compiler, trace).run


backend = Backend()
