"""Compiles tensor IR into a program, and accounts for it."""

import contextlib
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch

from kiln import _native
from kiln._base import environment, progress, stats
from kiln._base.environment import log
from kiln._base.errors import CannotBuild, KilnError
from kiln._base.journal import Journal
from kiln._base.options import Options
from kiln._base.sites import SiteTable
from kiln._private import core
from kiln._programs import device_waits, host
from kiln._programs.freezing import FrozenProgram

Program = _native.Program | FrozenProgram
_numbers = itertools.count()


class Importer(_native.Importer):
    site_table: SiteTable

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        try:
            yield
        except KilnError as error:
            if self.unfinished_site >= 0:
                error.args = (f"{error}\n{self.site_table.locate([self.unfinished_site], '')}",)
            raise


def freeze(
    importer: Importer, part: _native.Graph | None, cpu_level: int = 0
) -> tuple[_native.Graph, list[tuple[_native.Graph, list[int]]]]:
    """The graph, now prepared, and the two parts that it splits into, if any."""
    graph = part or importer.graph
    return graph, _native.freeze(graph, part is not None, cpu_level)


def _gpus() -> list[Any]:
    if not torch.cuda.is_initialized() or torch.version.cuda is None:
        return []
    return [torch.cuda.get_device_properties(k) for k in range(torch.cuda.device_count())]


def _resident_threads() -> dict[int, int]:
    """By CUDA index. Eager's dropout lays out its random numbers by this."""
    return {
        k: gpu.multi_processor_count * gpu.max_threads_per_multi_processor
        for k, gpu in enumerate(_gpus())
    }


@dataclasses.dataclass(frozen=True)
class ProgramCompiler:
    options: Options
    native: _native.Compiler = stats.compiler
    journal: Journal = dataclasses.field(default_factory=Journal)
    is_for_package: bool = False
    gpu_architecture: int = 0  # that a package is for
    may_run_eagerly: bool = False  # a graph whose kernels cannot be built

    def importer(self, makes_draws: bool = True, is_inference: bool = False) -> Importer:
        number, lowered_sites = self.journal.next_importer()
        majors = [gpu.major for gpu in _gpus()] + [self.gpu_architecture // 10 or 9]
        importer = Importer(
            default_float=host.DTYPES[torch.get_default_dtype()],
            deterministic=torch.are_deterministic_algorithms_enabled(),
            allows_tf32=core.allows_tf32(),
            convolves_in_tf32=core.convolves_in_tf32(),
            emulates_gpu=self.native.emulates_gpu,
            has_tensor_cores=min(majors) >= 8,
            is_inference=is_inference or self.is_for_package,
            is_for_package=self.is_for_package,
            resident_threads=_resident_threads() if makes_draws and not self.is_for_package else {},
            lowered_sites=lowered_sites,
        )
        importer.site_table = SiteTable(number, importer.sites)
        return importer

    def compile(
        self,
        importer: Importer,
        constants: list[Any],
        import_seconds: float,
        part: _native.Graph | None = None,
        is_inference: bool = False,
    ) -> Program:
        """The importer's graph, or a part that it has been split into."""

        def program_of(graph: _native.Graph | None, seconds: float = 0) -> _native.Program:
            return self.load(self.build(importer, seconds, graph), constants)

        # Nothing shows each write to a GPU's memory, so nothing that follows from it can be kept.
        if not (self.options.freezing and is_inference) or (part or importer.graph).uses_gpu:
            return program_of(part, import_seconds)
        whole = part or importer.graph
        if part is None:
            whole.prepare()
        _, parts = freeze(importer, whole.duplicate())
        if not parts:
            return program_of(whole, import_seconds)
        (folding, weights), (rest, sources) = parts
        return FrozenProgram(
            program_of(folding),
            weights,
            program_of(rest, import_seconds),
            sources,
            lambda: program_of(whole),
        )

    def build(
        self,
        importer: Importer,
        import_seconds: float,
        part: _native.Graph | None = None,
        cpu_level: int = 0,
        gpu_architecture: int = 0,
    ) -> _native.Program:
        """For this machine, unless another is named. The program cannot run until it is loaded."""
        number = next(_numbers)
        with progress.shown(f"Kiln is compiling program {number}"):
            program = self.native.compile(
                part or importer.graph,
                part is not None,
                cpu_threads=torch.get_num_threads(),
                dump_prefix=environment.dump_prefix(number),
                cache_folder=environment.cache_folder() if self.options.cache else "",
                cache_bytes=environment.cache_bytes(),
                cpu_level=cpu_level,
                gpu_architecture=gpu_architecture,
            )
        program.add_import(import_seconds, importer.site_table.locate)
        self.journal.programs[program] = importer.site_table
        _report(number, program, importer.site_table)
        return program

    def load(
        self, program: _native.Program, constants: list[Any], may_recur: bool = True
    ) -> _native.Program:
        captures = may_recur and self.options.cuda_graphs
        self.native.load(program, host, constants, captures)
        if captures and torch.cuda.is_initialized():
            device_waits.intercept()
        return program


def warn_of_eager_runs(cause: CannotBuild) -> None:
    """Once for each cause, although the names of temporary folders in it differ."""
    text = re.sub(r"/kiln-\w{6}/", "/kiln-*/", str(cause))
    environment.warn_once(f"Kiln cannot build kernels, so PyTorch runs the calls: {text}")


def is_fallback(name: str, is_kernel: bool) -> bool:
    return not is_kernel and not name.startswith("kiln.")


def fallback_reason(site_table: SiteTable, sites: list[int]) -> str:
    if not sites:
        return "it copies or writes a tensor in a way that Kiln has no kernel for"
    return site_table[sites[0]].refusal or "PyTorch's library serves it"


def _report(number: int, program: _native.Program, site_table: SiteTable) -> None:
    seconds = program.seconds
    steps = program.steps()
    kernels = sum(is_kernel for _, is_kernel in steps)
    fallbacks = [name for name, is_kernel in steps if is_fallback(name, is_kernel)]
    stats.count("programs")
    stats.count("kernels_compiled", program.kernels_compiled)
    stats.count("cache_hits", program.kernels_reused)
    stats.count("kernel_steps", kernels)
    stats.count_fallbacks(fallbacks)
    stats.add_seconds(seconds)
    if program.cache_warning:
        environment.warn_once(program.cache_warning)
    if not log.isEnabledFor(logging.INFO):
        return
    log.info(
        "program %d: %d kernel steps and %d calls to PyTorch, in %.2f s",
        number,
        kernels,
        len(fallbacks),
        sum(part for _, part in seconds),
    )
    firsts: dict[tuple[str, str], list[int]] = {}
    for (name, is_kernel), (sites, *_) in zip(steps, program.notes(), strict=True):
        if is_fallback(name, is_kernel):
            firsts.setdefault((name, fallback_reason(site_table, sites)), sites)
    for (op, reason), sites in firsts.items():
        place = site_table[sites[0]].place if sites else "an unknown line"
        log.info("program %d: %s goes to PyTorch: %s (%s)", number, op, reason, place)
    log.debug("program %d:\n%s", number, program)
