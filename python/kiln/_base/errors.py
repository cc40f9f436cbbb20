"""What goes wrong, and what keeps a call from being replayed."""

import enum
from typing import NamedTuple


class KilnError(RuntimeError):
    """A failure to compile or to run. The message says whose fault it is."""


class KilnIndexError(KilnError, IndexError):
    """An index out of range. Eager raises one base class or the other, depending on the op."""


class CannotBuild(KilnError):
    """This machine cannot build kernels at present, as for lack of a compiler or of disk space."""


class Remedy(enum.Enum):
    """For the calls that are not replayed."""

    PYTHON = enum.auto()
    DYNAMO = enum.auto()  # which follows sizes and state that change


class Refusal(Exception):
    """Why a call cannot be replayed. It never reaches the user."""

    def __init__(
        self, reason: str, untraced: int = -1, line: str = "", remedy: Remedy = Remedy.PYTHON
    ) -> None:
        super().__init__(reason)
        # The number of the storage of unknown provenance, if that is the reason.
        self.untraced = untraced
        # In the user's code, if it is not the one that is running.
        self.line = line
        self.remedy = remedy


class Complaint(NamedTuple):
    reason: str
    line: str
    remedy: Remedy = Remedy.PYTHON
    may_pass: bool = False  # as a lazy set-up does, so another recording is worth a try

    def __str__(self) -> str:
        return f"{self.reason} ({self.line})"
