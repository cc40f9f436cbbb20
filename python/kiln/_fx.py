"""Compiles an FX graph of ATen calls."""

import itertools
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from kiln import _host, _native, _private, _stats
from kiln._importer import GraphImporter

_log = logging.getLogger("kiln")
_compiler = _native.Compiler()
_program_numbers = itertools.count()

if _level := os.environ.get("KILN_LOG"):
    _log.addHandler(logging.StreamHandler())
    _log.setLevel(logging.DEBUG if _level.lower() == "debug" else logging.INFO)


class CompiledGraph:
    def __init__(self, program: _native.Program, attributes: list[torch.Tensor]) -> None:
        self.program = program
        self._attributes = attributes

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Empties `arguments`, so that each tensor can be freed after its last use."""
        arguments += self._attributes
        with _private.below_autograd():
            results = self.program.run(arguments)
        _stats.count("compiled_runs")
        return results


def _dump_prefix(number: int) -> str:
    folder = os.environ.get("KILN_DUMP_DIR")
    if not folder:
        return ""
    Path(folder).mkdir(parents=True, exist_ok=True)
    return str(Path(folder) / f"{os.getpid()}-program{number}-")


def compile_graph(
    module: GraphModule,
    *,
    orders: Mapping[str, list[int]] | None = None,
    any_layout: Sequence[int] = (),
    compiler: _native.Compiler = _compiler,
) -> CompiledGraph:
    """The graph must be functional, and have example values. See GraphImporter for the layouts."""
    number = next(_program_numbers)
    start = time.perf_counter()
    graph = GraphImporter(module, orders or {}, any_layout, compiler.emulates_gpu)
    lowering = time.perf_counter() - start
    program = compiler.compile(
        graph.native, _host, graph.constants, torch.get_num_threads(), _dump_prefix(number)
    )

    steps = program.steps()
    fallbacks = [name for name, is_kernel in steps if not is_kernel]
    _stats.count("programs")
    _stats.count("kernels_compiled", program.kernels_compiled)
    _stats.count("cache_hits", program.kernels_reused)
    _stats.count("kernel_steps", len(steps) - len(fallbacks))
    _stats.count_fallbacks(fallbacks)
    _stats.add_seconds([("import", lowering), *program.seconds])
    _log.info(
        "program %d: %d kernel steps and %d calls to PyTorch, in %.2f s",
        number,
        len(steps) - len(fallbacks),
        len(fallbacks),
        time.perf_counter() - start,
    )
    for op, reason in dict.fromkeys(graph.native.refusals):
        _log.info("program %d: %s goes to PyTorch: %s", number, op, reason)
    _log.debug("program %d:\n%s", number, program)
    return CompiledGraph(program, graph.attributes)
