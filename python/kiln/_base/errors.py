"""What goes wrong, and what keeps a call from being replayed."""

from typing import NamedTuple


class KilnError(RuntimeError):
    """A failure to compile or to run. The message says whose fault it is."""


class KilnIndexError(KilnError, IndexError):
    """An index out of range. Eager raises one base class or the other, depending on the op."""


class CannotBuild(KilnError):
    """This machine cannot build kernels at present, as for lack of a compiler or of disk space."""


class Abandoned(BaseException):
    """Ends a call that cannot go on with its stand-ins, so that it can start again without them.

    It never reaches the user, whose handlers must not take it for an error of their own.
    """


class Refusal(Exception):
    """Why a call cannot be replayed. It never reaches the user."""

    def __init__(self, reason: str, untraced: int = -1, line: str = "") -> None:
        super().__init__(reason)
        # The number of the storage of unknown provenance, if that is the reason.
        self.untraced = untraced
        # In the user's code, if it is not the one that is running.
        self.line = line


class Complaint(NamedTuple):
    reason: str
    line: str
    may_pass: bool = False  # as a lazy set-up does, so another recording is worth a try

    def __str__(self) -> str:
        return f"{self.reason} ({self.line})"
