"""Compiles a recorded forward call, and the backward passes seen after it, into programs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kiln import _native
from kiln._private import eager
from kiln._programs.compiler import Program, ProgramCompiler
from kiln._recording.region import Pattern
from kiln._recording.tape import Tape


class Take:
    """What is kept of a tape, as it stands after its forward phase or after both."""

    def __init__(
        self, tape: Tape, pattern: Pattern | None = None, gradients: Sequence[int] = ()
    ) -> None:
        self.trace = tape.recorder.trace
        self.constants = list(tape.recorder.constants)
        self.literals = list(tape.literals)
        self.places = list(tape.locator.places)
        self.pattern = pattern
        # The inputs that the backward gives gradients to.
        self.gradients = gradients

    def has_forward_of(self, other: "Take") -> bool:
        return (
            self.trace.digest(1) == other.trace.digest(1)
            and self.constants == other.constants
            and all(map(_have_same_bits, self.literals, other.literals))
        )


def _have_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.reshape(-1).view(torch.uint8).equal(b.reshape(-1).view(torch.uint8))


class Runnable:
    """A program, and where its arguments are in a list that its caller makes."""

    def __init__(self, program: Program, order: list[int], literals: list[torch.Tensor]) -> None:
        self.program = program
        self._order, self._literals = order, literals
        self._calls_pytorch = not all(is_kernel for _, is_kernel in program.steps())

    def arguments(self, given: list[Any]) -> list[Any]:
        table = given + self._literals if self._literals else given
        return [table[k] for k in self._order]

    def run(self, arguments: list[Any]) -> Any:
        if not self._calls_pytorch:
            return self.program.run(arguments)
        with eager.as_recorded():
            return self.program.run(arguments)


@dataclass(frozen=True)
class Backward:
    """It takes a gradient or None for each differentiable result, and then the saved values."""

    pattern: Pattern
    runnable: Runnable
    gradients: Sequence[int]


class Plan:
    """The forward takes the objects that the guards pick."""

    def __init__(
        self, compiler: ProgramCompiler, takes: Sequence[Take], tangent_count: int
    ) -> None:
        start = time.perf_counter()
        constants: list[Any] = []
        traces, importer = [], compiler.importer(is_inference=not tangent_count)
        for take in takes:
            traces.append((take.trace, len(constants), len(importer.site_table.places)))
            constants += take.constants
            importer.site_table.places += take.places
        with importer.locating_errors():
            feeds, is_read, parts = _native.split_traces(importer, traces)
        seconds = time.perf_counter() - start
        self.site_table = importer.site_table
        self._feeds, self._takes, self._tangent_count = feeds, takes, tangent_count

        def runnable(part: tuple[_native.Graph, list[int]], seconds: float) -> Runnable:
            graph, sources = part
            program = compiler.compile(importer, constants, seconds, graph, not tangent_count)
            return self._runnable(program, sources)

        self.forward = runnable(parts[0], seconds)
        self.backwards = [
            Backward(take.pattern, runnable(part, 0), take.gradients)
            for take, part in zip(takes, parts[1:], strict=False)
            if take.pattern
        ]
        own = [feeds[source] for source in parts[0][1]]
        # By argument of the forward.
        self.spans = [(k, *feed.span) for k, feed in enumerate(own) if feed.span]
        self.written_arguments = [k for k, feed in enumerate(own) if feed.is_written]
        # By input of the trace.
        self.written = [feed.number for feed in own if feed.is_written]
        self.overwritten = [
            f.number for f, read in zip(feeds, is_read, strict=True) if f.is_written and read
        ]
        self.reaches_outside = any(feed.reaches_outside for feed in own)

    def _runnable(self, program: Program, sources: list[int]) -> Runnable:
        """Literals follow what the caller gives, and so are counted from the end."""
        feeds = [self._feeds[source] if source >= 0 else None for source in sources]
        literals: list[torch.Tensor] = []
        order = []
        for source, feed in zip(sources, feeds, strict=True):
            if feed is None:
                order.append(self._tangent_count + ~source)
            elif feed.origin == _native.Origin.LITERAL:
                literals.insert(0, self._takes[feed.trace].literals[feed.number])
                order.append(-len(literals))
            else:
                order.append(feed.number)
        return Runnable(program, order, literals)
