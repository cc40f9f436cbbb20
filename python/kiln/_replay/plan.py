"""Compiles a recorded forward call, and the backward passes seen after it, into programs."""

import functools
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from kiln import _native
from kiln._private import distributed, settings
from kiln._programs.compiler import Program, ProgramCompiler
from kiln._recording.backward import Pattern
from kiln._recording.tape import Tape
from kiln._recording.wrappers import Gradients
from kiln._replay.runnables import Backward, Runnable, Stage


class Transcript:
    """What is kept of a tape, as it stands after its forward phase or after both."""

    def __init__(
        self, tape: Tape, pattern: Pattern | None = None, gradients: Gradients = ()
    ) -> None:
        self.trace = tape.recorder.trace
        self.domain = self.trace.domain()
        self.constants = list(tape.recorder.constants)
        self.literals = list(tape.literals)
        self.places = list(tape.locator.places)
        self.pattern = pattern
        # The targets that the backward gives gradients to.
        self.gradients = gradients

    @functools.cached_property
    def _forward_digest(self) -> str:
        return self.trace.digest(1)

    def has_forward_of(self, other: "Transcript") -> bool:
        return (
            self._forward_digest == other._forward_digest
            and all(map(_are_alike, self.constants, other.constants))
            and all(map(_have_same_bits, self.literals, other.literals))
        )

    def is_like(self, other: "Transcript") -> bool:
        return (
            (self.pattern, self.gradients) == (other.pattern, other.gradients)
            and len(self.constants) == len(other.constants)
            and self.has_forward_of(other)
            and (self.pattern is None or self.trace.digest(2) == other.trace.digest(2))
        )


def _are_alike(a: Any, b: Any) -> bool:
    """Comparing two of TorchScript's objects raises."""
    is_scripted = isinstance(a, torch.ScriptObject)
    return a is b or (distributed.are_alike(a, b) if is_scripted else bool(a == b))


def _have_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.reshape(-1).view(torch.uint8).equal(b.reshape(-1).view(torch.uint8))


# Copying less than this before each call costs next to nothing.
_FEW_BYTES = 1 << 14


class Plan:
    """The forward takes the objects that the guards pick."""

    def __init__(
        self,
        compiler: ProgramCompiler,
        transcripts: Sequence[Transcript],
        tangent_count: int,
        bucket_bytes: int,
    ) -> None:
        start = time.perf_counter()
        constants: list[Any] = []
        traces, importer = [], compiler.importer()
        for transcript in transcripts:
            starts = len(constants), len(importer.site_table.places)
            traces.append((transcript.trace, *starts, transcript.pattern is None))
            constants += transcript.constants
            importer.site_table.places += transcript.places
        with importer.locating_errors():
            feeds, self.domain = _native.import_traces(importer, traces)
        seconds = time.perf_counter() - start
        self.site_table = importer.site_table
        self._feeds, self.transcripts, self._tangent_count = feeds, transcripts, tangent_count
        programs, built = compiler.compile(
            importer, constants, seconds, not tangent_count, bucket_bytes
        )
        self.saved_numbers = built.saved_sizes
        self.forward = self._runnable(programs[0], built.parts[0].sources)
        stages: defaultdict[int, list[Stage]] = defaultdict(list)
        for program, part in zip(programs[1:], built.parts[1:], strict=True):
            stages[part.backward_pass].append(
                Stage(self._runnable(program, part.sources), part.results)
            )
        first_saved = tangent_count + self.saved_numbers
        self.backwards = [
            Backward(
                transcript.pattern,
                stages[k],
                transcript.gradients,
                first_saved,
                built.saved_tensors,
            )
            for k, transcript in enumerate(transcripts)
            if transcript.pattern
        ]
        own = [feeds[source] for source in built.parts[0].sources]
        # By argument of the forward.
        self.spans = [(k, *feed.span) for k, feed in enumerate(own) if feed.span]
        self.written_arguments = [k for k, feed in enumerate(own) if feed.is_written]
        # By input of the trace.
        self.written = [feed.number for feed in own if feed.is_written]
        self.overwritten = [
            f.number for f, read in zip(feeds, built.is_read, strict=True) if f.is_written and read
        ]
        self.reaches_outside = any(feed.reaches_outside for feed in own)
        self._at_risk = self._find_writes_before_failures(built.parts[0].storing)

    def inputs_by_stage(self, count: int) -> list[list[int]]:
        """The first pass that has stages decides. Inputs that it gives nothing to come last."""
        staged = next((own for own in self.backwards if len(own.targets) > 1), None)
        stages = [own for own in staged.targets[:-1] if own] if staged else []
        taken = {k for own in stages for k in own}
        rest = [k for k in range(count) if k not in taken]
        return [*stages, rest] if rest or not stages else stages

    def _find_writes_before_failures(
        self, storing: list[_native.Storing]
    ) -> list[tuple[int, bool]]:
        """Each argument that a failing run may have written to, and whether eager would only write
        the same values again."""
        program = self.forward.program
        failures = program.failures_after_uses() if isinstance(program, _native.Program) else None
        found = []
        for k in self.written_arguments:
            from_first_use, from_last_use = failures[k] if failures else (True, True)
            if from_last_use if storing[k] == _native.Storing.WHOLE else from_first_use:
                found.append((k, storing[k] == _native.Storing.REPLACES_ELEMENTS))
        return found

    def back_up(self, arguments: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """What would have to be put back after an error, each with its copy."""
        return [
            (arguments[k].data, arguments[k].data.clone())
            for k, is_repeatable in self._at_risk
            if not is_repeatable or arguments[k].nbytes < _FEW_BYTES
        ]

    def _runnable(self, program: Program, sources: list[int]) -> Runnable:
        """Literals follow what the caller gives, and so are counted from the end. The domain's
        numbers are left out, and come before all of these."""
        feeds = [self._feeds[source] if source >= 0 else None for source in sources]
        literals: list[torch.Tensor] = []
        order = []
        for source, feed in zip(sources, feeds, strict=True):
            if feed is None:
                order.append(self._tangent_count + ~source)
            elif feed.provenance == _native.Provenance.NUMBER:
                continue
            elif feed.provenance == _native.Provenance.LITERAL:
                literals.insert(0, self.transcripts[feed.trace].literals[feed.number])
                order.append(-len(literals))
            else:
                order.append(feed.number)
        return Runnable(program, order, literals)


class Planner:
    """Recordings that did the same share a plan, as the equal layers of a model do."""

    def __init__(self, compiler: ProgramCompiler) -> None:
        self.compiler, self.journal = compiler, compiler.journal
        # With the settings that each was compiled under.
        self._plans: weakref.WeakKeyDictionary[Plan, Any] = weakref.WeakKeyDictionary()

    def plan(
        self, transcripts: Sequence[Transcript], tangent_count: int, bucket_bytes: int
    ) -> Plan:
        sizes = len(transcripts), tangent_count, bucket_bytes
        conditions = sizes, torch.get_num_threads(), settings.read_all()
        for plan, own in list(self._plans.items()):
            is_like = own == conditions and all(
                map(Transcript.is_like, transcripts, plan.transcripts)
            )
            # A program may hold for fewer sizes than its trace does.
            if is_like and plan.domain.admits_example_of(transcripts[0].domain):
                return plan
        plan = Plan(self.compiler, transcripts, tangent_count, bucket_bytes)
        self._plans[plan] = conditions
        return plan
