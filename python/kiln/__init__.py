"""Kiln compiles PyTorch programs: `kiln.compile(model)`, or `torch.compile(backend="kiln")`."""

from kiln._compile import compile
from kiln._errors import KilnError, KilnIndexError
from kiln._stats import stats

__all__ = ["KilnError", "KilnIndexError", "compile", "stats"]
