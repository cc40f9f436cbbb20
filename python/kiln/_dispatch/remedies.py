"""Serves the calls that are not replayed, and says why once."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from kiln._autograd.passes import Passes
from kiln._base import places, stats
from kiln._base.environment import log
from kiln._base.errors import CannotBuild, Complaint, KilnError
from kiln._base.journal import Journal
from kiln._dispatch.parts import Parts
from kiln._programs.compiler import warn_of_eager_runs
from kiln._recording.recording import Recording


class Remedies(Protocol):
    cannot_build: bool

    def choose(self, complaint: Complaint, args: Sequence[Any]) -> Callable[..., Any]:
        """What serves such calls from now on."""

    def chosen(self) -> Callable[..., Any]:
        """After that has been chosen."""

    def learn_from(self, recording: Recording) -> None:
        """Of one that is dropped."""

    def note_eager(self, reason: str) -> None: ...

    def note_transform(self) -> None:
        """A transform of torch.func has been applied to the function from outside."""

    def takes(self, error: CannotBuild) -> bool:
        """Whether the calls go on without kernels."""


def warn(message: str, line: str, is_logged: bool = False) -> None:
    """At the user's line. It never fails the call, as a filter could make it."""
    file, _, number = line.rpartition(":")
    try:
        if is_logged:
            log.warning("%s", message)
        elif number.isdecimal():
            warnings.warn_explicit(message, UserWarning, file, int(number))
        else:
            warnings.warn(message, stacklevel=2)
    except UserWarning:
        log.warning("%s", message)


class BaseRemedies:
    def __init__(self, journal: Journal) -> None:
        self.cannot_build = False
        self._journal = journal

    def learn_from(self, recording: Recording) -> None:
        pass

    def note_eager(self, reason: str) -> None:
        self._journal.note_once("a call runs eagerly", reason, places.current_line())

    def note_transform(self) -> None:
        line = places.current_line()
        if self._journal.note_once("a transform is applied from outside", "it is not compiled", ""):
            warn(
                "A compiled function runs eagerly under vmap, grad, jacrev and the other "
                "transforms of torch.func. Compile the transformed function instead, as in "
                "kiln.compile(torch.func.vmap(f)).",
                line,
            )

    def takes(self, error: CannotBuild) -> bool:
        self.cannot_build = True
        self.note_eager(f"no kernel can be built: {error}")
        warn_of_eager_runs(error)
        return True


class Strict(BaseRemedies):
    """For fullgraph=True."""

    def choose(self, complaint: Complaint, args: Sequence[Any]) -> Callable[..., Any]:
        raise KilnError(
            f"kiln.compile cannot replay this call, since {complaint}. Without fullgraph=True it "
            "would run in Python."
        )

    def chosen(self) -> Callable[..., Any]:
        raise AssertionError("none has been chosen")

    def takes(self, error: CannotBuild) -> bool:
        return False


class OfDerivative(BaseRemedies):
    """Running a derivative in Python would repeat the forward, so the calls go to eager whole."""

    def __init__(self, passes: Passes, function: Callable[..., Any]) -> None:
        super().__init__(passes.planner.journal)
        self._passes, self._function = weakref.ref(passes), function

    def choose(self, complaint: Complaint, args: Sequence[Any]) -> Callable[..., Any]:
        if passes := self._passes():
            passes.give_up(f"it is differentiated again, and {complaint.reason}")
        return self._function

    def chosen(self) -> Callable[..., Any]:
        return self._function


class Lenient(BaseRemedies):
    """A part of a model does not warn."""

    def __init__(self, function: Callable[..., Any], parts: Parts, is_part: bool = False) -> None:
        super().__init__(parts.journal)
        self._function, self._parts = function, parts
        self._has_warned = is_part
        self._is_part, self._call_warns = is_part, False

    def choose(self, complaint: Complaint, args: Sequence[Any]) -> Callable[..., Any]:
        what = "a module inside it" if self._is_part else "a call"
        if self._journal.note_once(f"{what} runs in Python", *complaint[:2]) and not self._is_part:
            stats.count_not_replayed(str(complaint))
        if not self._has_warned:
            self._has_warned = True
            # Whoever collects the call's own warnings should find just those.
            warn(
                f"kiln.compile cannot replay this call, since {complaint}. It runs in Python, and "
                "only the modules that it calls are compiled. Move that step out of the function, "
                'or use torch.compile(backend="kiln"), which cuts a function at such steps.',
                complaint.line,
                is_logged=self._call_warns,
            )
        return self._run_in_python

    def chosen(self) -> Callable[..., Any]:
        return self._run_in_python

    def learn_from(self, recording: Recording) -> None:
        self._call_warns |= recording.watcher.shows_warnings
        objects = recording.state.survey.objects
        self._parts.expect(x for x in objects if issubclass(type(x), torch.nn.Module))
        if recording.complaint and not recording.complaint.may_pass:
            self._parts.pass_over(recording.tape.refusing_modules)

    def _run_in_python(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_part:
            stats.count("eager_runs")
        return self._parts.run(self._function, args, kwargs, self._is_part)
