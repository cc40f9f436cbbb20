"""Keeps a custom op from running twice, where a replayed call has to run again in eager."""

import abc
import collections
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kiln._private import core, eager, settings
from kiln._recording import ops

_thread = threading.local()


class Pending(abc.ABC):
    """The outcome of an op that is still at work on it."""

    def __init__(self, outcome: Any) -> None:
        self.outcome, self.is_logged = outcome, False

    @abc.abstractmethod
    def wait(self) -> None:
        """It may be called again."""

    def finish(self) -> Any:
        """Gives the outcome for the program to use, and keeps a copy for the log."""
        self.wait()
        outcome, self.outcome = self.outcome, _copy(self.outcome) if self.is_logged else None
        return outcome


class Log:
    """What the custom ops of one replay gave or raised, for as long as that fits the room."""

    def __init__(self, room: float) -> None:
        self.outcomes: list[Any] = []
        self._room = room

    @property
    def is_whole(self) -> bool:
        return self._room >= 0

    def in_use(self) -> settings.Change:
        """For _native.call_within."""
        use = functools.partial(functools.partial, setattr, _thread, "log")
        return use(self), use(getattr(_thread, "log", None))

    def add(self, outcome: Any) -> None:
        is_pending = isinstance(outcome, Pending)
        self._room -= sum(
            x.nbytes for x in ops.tensors_in(outcome.outcome if is_pending else outcome)
        )
        if self.is_whole:
            self.outcomes.append(_copy(outcome))
            if is_pending:
                outcome.is_logged = True


def log_in_use() -> Log:
    return getattr(_thread, "log", None) or Log(-1)


def _copy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_copy, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Logged:
    """A custom op, as a program calls it."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        log = log_in_use()
        try:
            outcome = self.function(*arguments)
        except Exception as error:
            log.add(error)
            raise
        log.add(outcome)
        return outcome


class Repeater(eager.Mode):
    """Answers each custom op from the log, and runs those that come after its end."""

    def __init__(self, log: Log | None) -> None:
        self._outcomes = collections.deque(log.outcomes if log else ())

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if eager.fake_mode() is not None:
            return overload(*args, **kwargs or {})
        if any(map(eager.has_own_dispatch, types)):
            return NotImplemented  # The subclass may turn it into custom ops.
        op = ops.describe(overload) if isinstance(overload, core.OpOverload) else None
        if op is None or not op.is_opaque:
            with eager.with_conjugation():
                return overload(*args, **kwargs or {})
        arguments = op.arguments(args, kwargs or {})
        if not self._outcomes:
            return op.run_as_in_eager(arguments, settings.callers_modes(overload.name()))
        outcome = self._outcomes.popleft()
        if isinstance(outcome, Pending):
            outcome.wait()
            outcome = outcome.outcome
        if isinstance(outcome, Exception):
            written = vars(outcome).pop(ops.WRITTEN_SO_FAR, ())
            for target, value in zip(op.targets(arguments), written, strict=False):
                target.copy_(value)
            raise outcome
        return op.finish_from_copies(arguments, outcome) if op.written else _copy(outcome)
