class KilnError(RuntimeError):
    """A failure to compile or to run. The message says whose fault it is."""


class KilnIndexError(KilnError, IndexError):
    """An index out of range. Eager raises one base class or the other, depending on the op."""
