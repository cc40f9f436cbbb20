"""Compiles an FX graph of ATen calls."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from kiln._base import environment
from kiln._base.errors import CannotBuild
from kiln._fx import strides
from kiln._fx.importer import Boundary, GraphImporter
from kiln._fx.uncompiled import UncompiledGraph
from kiln._private import core
from kiln._programs.compiler import Program, ProgramCompiler, warn_of_eager_runs


class CompiledGraph:
    def __init__(self, program: Program, attributes: list[torch.Tensor]) -> None:
        self.program = program
        self._attributes = attributes
        # Makes the version of a program that draws which may run inside the user's CUDA graph.
        self.for_capture: Callable[[], CompiledGraph | UncompiledGraph] | None = None

    def __call__(self, arguments: list[Any]) -> Any:
        """Empties `arguments`, so that each tensor can be freed after its last use."""
        if self.for_capture and torch.cuda.is_current_stream_capturing():
            return self.for_capture()(arguments)
        arguments += self._attributes
        with core.below_autograd():
            return self.program.run(arguments)

    def result_order(self, position: int) -> list[int]:
        return self.program.result_order(position)


def compile_graph(
    compiler: ProgramCompiler,
    module: GraphModule,
    boundary: Boundary | None = None,
    makes_draws: bool = True,
) -> CompiledGraph | UncompiledGraph:
    """The graph must be functional, and have example values."""
    start = time.perf_counter()
    strides.correct_strides(module)
    boundary = boundary or Boundary()
    graph = GraphImporter(module, boundary, compiler.importer(makes_draws))
    seconds = time.perf_counter() - start
    graph.compile_subgraphs(functools.partial(compile_graph, compiler, makes_draws=makes_draws))
    try:
        [program], _ = compiler.compile(
            graph.native, graph.constants, seconds, boundary.is_inference
        )
    except CannotBuild as error:
        if not compiler.may_run_eagerly:
            raise
        warn_of_eager_runs(error)
        return UncompiledGraph(module, [name for name, order in boundary.orders.items() if order])
    compiled = CompiledGraph(program, graph.attributes)
    for device in graph.foreign_devices:
        environment.warn_once(
            f"Kiln has no code generator for {device} devices, so their ops run in PyTorch."
        )
    if torch.cuda.is_initialized() and ("kiln.draw", False) in compiled.program.steps():
        compiled.for_capture = functools.cache(
            lambda: compile_graph(compiler, module, boundary, makes_draws=False)
        )
    return compiled
