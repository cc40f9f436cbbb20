"""Kiln compiles PyTorch programs. Use it as `torch.compile(model, backend="kiln")`."""

from kiln._errors import KilnError, KilnIndexError
from kiln._stats import stats

__all__ = ["KilnError", "KilnIndexError", "stats"]
