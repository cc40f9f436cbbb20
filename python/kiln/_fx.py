"""Compiles an FX graph of ATen calls."""

import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from kiln import _environment, _host, _native, _private, _stats, _strides
from kiln._environment import log
from kiln._importer import Boundary, GraphImporter
from kiln._options import Options

_program_numbers = itertools.count()


class CompiledGraph:
    def __init__(self, program: _native.Program, attributes: list[torch.Tensor]) -> None:
        self.program = program
        self._attributes = attributes
        # Makes the version of a program that draws which may run inside the user's CUDA graph.
        self.for_capture: Callable[[], CompiledGraph] | None = None

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Empties `arguments`, so that each tensor can be freed after its last use."""
        if self.for_capture and torch.cuda.is_current_stream_capturing():
            return self.for_capture()(arguments)
        arguments += self._attributes
        with _private.below_autograd():
            results = self.program.run(arguments)
        _stats.count("compiled_runs")
        return results


@dataclasses.dataclass(frozen=True)
class GraphCompiler:
    options: Options
    native: _native.Compiler = _stats.compiler
    makes_draws: bool = True

    def __call__(self, module: GraphModule, boundary: Boundary | None = None) -> CompiledGraph:
        """The graph must be functional, and have example values."""
        number = next(_program_numbers)
        start = time.perf_counter()
        _strides.correct_strides(module)
        graph = GraphImporter(
            module, boundary or Boundary(), self.native.emulates_gpu, self.makes_draws
        )
        seconds = time.perf_counter() - start
        graph.compile_subgraphs(self)
        program = self.native.compile(
            graph.native,
            _host,
            graph.constants,
            cpu_threads=torch.get_num_threads(),
            dump_prefix=_environment.dump_prefix(number),
            cache_folder=_environment.cache_folder() if self.options.cache else "",
            cache_bytes=_environment.cache_bytes(),
            cuda_graphs=self.options.cuda_graphs,
        )
        _report(number, program, graph, [("import", seconds), *program.seconds])
        compiled = CompiledGraph(program, graph.attributes)
        if not self.native.emulates_gpu and ("kiln.draw", False) in program.steps():
            plain = dataclasses.replace(self, makes_draws=False)
            compiled.for_capture = functools.cache(lambda: plain(module, boundary))
        return compiled


def _report(
    number: int, program: _native.Program, graph: GraphImporter, seconds: list[tuple[str, float]]
) -> None:
    steps = program.steps()
    kernels = sum(is_kernel for _, is_kernel in steps)
    fallbacks = [
        name for name, is_kernel in steps if not is_kernel and not name.startswith("kiln.")
    ]
    _stats.count("programs")
    _stats.count("kernels_compiled", program.kernels_compiled)
    _stats.count("cache_hits", program.kernels_reused)
    _stats.count("kernel_steps", kernels)
    _stats.count_fallbacks(fallbacks)
    _stats.add_seconds(seconds)
    if program.cache_warning:
        _environment.warn_once(program.cache_warning)
    for device in graph.foreign_devices:
        _environment.warn_once(
            f"Kiln has no code generator for {device} devices, so their ops run in PyTorch."
        )
    total = sum(part for _, part in seconds)
    log.info(
        "program %d: %d kernel steps and %d calls to PyTorch, in %.2f s",
        number,
        kernels,
        len(fallbacks),
        total,
    )
    refusals = dict.fromkeys(graph.native.refusals)
    unlowered = (
        set(fallbacks).difference(_native.lowered_ops()) if log.isEnabledFor(logging.INFO) else ()
    )
    for op, reason in [*refusals, *((op, "it has no lowering") for op in sorted(unlowered))]:
        log.info("program %d: %s goes to PyTorch: %s", number, op, reason)
    log.debug("program %d:\n%s", number, program)
