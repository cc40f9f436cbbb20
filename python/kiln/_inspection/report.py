"""What kiln.explain gives: data, and a short text made from it."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kiln._base.journal import Event
from kiln._base.places import Place
from kiln._inspection import page

_MOST_LINES = 8
_SLOWEST = 3
_PRODUCT = re.compile(r"mm\.|convolution|attention")


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    operands: str
    file: str
    line: int
    module: str
    is_backward: bool


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    is_kernel: bool
    device: str
    ops: list[Op]
    fallback: str  # why PyTorch runs it, if it does
    cut: str  # why it is in no CUDA graph, if there is more to say than that it stands alone
    seconds: float | None  # None if the call did not reach it
    # Estimates, at the sizes that it was compiled on:
    bytes: int
    operations: int
    live_bytes: int  # without the program's arguments

    @property
    def place(self) -> str:
        """Of its product, if it has one, and otherwise of its first op."""
        known = [op for op in self.ops if op.file]
        op = min(known, key=lambda op: not _PRODUCT.search(op.name), default=None)
        return str(Place(op.file, op.line, op.module, op.is_backward) if op else Place())


@dataclasses.dataclass(frozen=True)
class Segment:
    begin: int
    end: int
    is_graph: bool
    failure: str  # of its last capture


@dataclasses.dataclass(frozen=True)
class Program:
    steps: list[Step]
    segments: list[Segment]  # none without a GPU
    compile_seconds: dict[str, float]
    sources: dict[str, str]  # by kernel


def _count(amount: int, noun: str) -> str:
    return f"{amount} {noun}{'s' * (amount != 1)}"


def _section(title: str, lines: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Each line has a text, and a place. Of those with one text, the first place is shown."""
    places: collections.defaultdict[str, list[str]] = collections.defaultdict(list)
    for text, place in lines:
        places[text].append(place)
    if places:
        yield f"{title}:"
    for text, found in list(places.items())[:_MOST_LINES]:
        yield f"  {text}"
        yield f"    at {found[0]}" + f", and {len(found) - 1} more" * (len(found) > 1)
    if len(places) > _MOST_LINES:
        yield f"  and {len(places) - _MOST_LINES} more"


def _headline(program: Program) -> Iterator[str]:
    steps = program.steps
    times = [step.seconds for step in steps if step.seconds is not None]
    kernels = sum(step.is_kernel for step in steps)
    parts = [
        f"{_count(kernels, 'kernel')} ({len(program.sources)} distinct)",
        _count(sum(bool(step.fallback) for step in steps), "fallback"),
        *[_count(sum(s.is_graph for s in program.segments), "CUDA graph")] * bool(program.segments),
        f"{max((step.live_bytes for step in steps), default=0) / 2**20:.1f} MiB planned",
        f"{sum(times) * 1e3:.3f} ms" if times else "not run by this call",
    ]
    yield ", ".join(parts)
    stages = sorted(program.compile_seconds.items(), key=lambda pair: -pair[1])
    slowest = ", ".join(f"{stage} {seconds:.3f}" for stage, seconds in stages[:_SLOWEST])
    yield f"  compiled in {sum(program.compile_seconds.values()):.2f} s: {slowest}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    name: str
    programs: list[Program]
    events: list[Event]  # recompiles, refusals and graph breaks

    def as_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return dataclasses.asdict(self) | {"events": [event._asdict() for event in self.events]}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page, which holds the lines of source that it shows.

        It first measures the machine's ceilings, which takes a second or two.
        """
        page.save(self.as_dict(), str(self), path)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {_count(len(self.programs), 'program')}"]
        for number, program in enumerate(self.programs):
            lines.append(f"Program {number}: " + "\n".join(_headline(program)))
        steps = [step for program in self.programs for step in program.steps]
        timed = sorted((step for step in steps if step.seconds), key=lambda s: -(s.seconds or 0))
        lines += _section(
            "Slowest steps",
            ((f"{(s.seconds or 0) * 1e3:.3f} ms {s.name}", s.place) for s in timed[:_SLOWEST]),
        )
        lines += _section(
            "Left to PyTorch", ((f"{s.name}: {s.fallback}", s.place) for s in steps if s.fallback)
        )
        cuts = [(f"{step.name}: {step.cut}", step.place) for step in steps if step.cut]
        cuts += [
            (f"a capture failed: {segment.failure}", program.steps[segment.begin].place)
            for program in self.programs
            for segment in program.segments
            if segment.failure
        ]
        lines += _section("Outside CUDA graphs", cuts)
        lines += _section(
            "Recompiles, and calls that are not replayed",
            ((f"{what}, since {reason}", line) for what, reason, line in self.events),
        )
        return "\n".join(lines)
