"""Runs a compiled call until it has settled, times its steps, and gathers a report."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kiln import _native
from kiln._base import places
from kiln._base.sites import SiteTable
from kiln._inspection.inspected import Inspected
from kiln._inspection.rehearsal import Rehearsal
from kiln._inspection.report import Op, Program, Report, Segment, Step
from kiln._private import eager
from kiln._programs import compiler

_TIMED_CALLS = 3


class _Stopwatch:
    """Keeps each step's shortest time."""

    def __init__(self, program: _native.Program) -> None:
        self.seconds: dict[int, float] = {}
        self._gpus = {index for _, index, *_ in program.notes() if index >= 0}
        self._step, self._start = -1, 0.0

    def __call__(self, step: int) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        took = time.perf_counter() - self._start
        if step == self._step + 1 and step > 0:
            self.seconds[step - 1] = min(took, self.seconds.get(step - 1, took))
        self._step, self._start = step, time.perf_counter()


@contextlib.contextmanager
def _timed(programs: list[_native.Program]) -> Iterator[list[_Stopwatch]]:
    stopwatches = [_Stopwatch(program) for program in programs]
    try:
        for program, stopwatch in zip(programs, stopwatches, strict=True):
            program.observe(stopwatch)
        yield stopwatches
    finally:
        for program in programs:
            program.observe(None)


def _describe(
    program: _native.Program, site_table: SiteTable, times: Mapping[int, float]
) -> Program:
    segments, notes = [Segment(*segment) for segment in program.segments()], program.notes()
    has_gpus = any(index >= 0 for _, index, *_ in notes)
    has_graphs = has_gpus or any(segment.is_graph for segment in segments)
    steps = []
    for k, ((name, is_kernel), note) in enumerate(zip(program.steps(), notes, strict=True)):
        sites, index, moved, operations, alive, obstacle = note
        is_fallback = compiler.is_fallback(name, is_kernel)
        ops = [
            Op(op, operands, *place)
            for op, operands, place, _ in map(site_table.__getitem__, sites)
        ]
        steps.append(
            Step(
                name=name,
                is_kernel=is_kernel,
                device=f"cuda:{index}" if index >= 0 else "cpu",
                ops=ops,
                fallback=compiler.fallback_reason(site_table, sites) if is_fallback else "",
                cut=(obstacle or "it runs on the CPU" * (has_gpus and index < 0)) * has_graphs,
                seconds=times.get(k),
                bytes=moved,
                operations=operations,
                live_bytes=alive,
            )
        )
    seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
    for stage, part in program.seconds:
        seconds[stage] += part
    return Program(steps, segments if has_graphs else [], dict(seconds), program.sources)


def _no_work_for(original: Any) -> str:
    if isinstance(getattr(original, "__self__", None), torch.nn.Module):
        return "a method runs in Python, and this one calls no module"
    return "it calls no op of PyTorch's"


class Explainer:
    """Each report also covers the calls before it."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._inspected = Inspected(function, options)
        self._compiled, self._journal = self._inspected.compiled()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Report:
        original = self._inspected.original
        rehearsal = Rehearsal(original, args, kwargs)
        before = eager.graph_breaks()
        rehearsal.settle(self._compiled)
        known = {event.reason for event in self._journal.events}
        for reason in {text.partition("\n")[0] for text in eager.graph_breaks() - before} - known:
            line = "a line that TORCH_LOGS=graph_breaks shows"
            self._journal.note("Dynamo leaves code to eager", reason, line)
        programs = dict(self._journal.programs)
        if not (programs or self._journal.events):
            self._journal.note(
                "nothing is compiled", _no_work_for(original), places.line_of(original)
            )
        with _timed(list(programs)) as stopwatches:
            for _ in range(_TIMED_CALLS):
                rehearsal.run(self._compiled)
        described = [
            _describe(program, site_table, stopwatch.seconds)
            for (program, site_table), stopwatch in zip(programs.items(), stopwatches, strict=True)
        ]
        name = getattr(original, "__qualname__", type(original).__name__)
        return Report(name, described, list(self._journal.events))
