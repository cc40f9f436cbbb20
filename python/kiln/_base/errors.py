class KilnError(RuntimeError):
    """A failure to compile or to run. The message says whose fault it is."""


class KilnIndexError(KilnError, IndexError):
    """An index out of range. Eager raises one base class or the other, depending on the op."""


class CannotBuild(KilnError):
    """This machine cannot build kernels at present, as for lack of a compiler or of disk space."""


class Refusal(Exception):
    """Why a call cannot be replayed. It never reaches the user."""

    def __init__(self, reason: str, stranger: int = -1) -> None:
        super().__init__(reason)
        # The number of the storage of unknown origin, if that is the reason.
        self.stranger = stranger
