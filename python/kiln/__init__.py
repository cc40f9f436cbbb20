"""Kiln compiles PyTorch programs: `kiln.compile(model)`, or `torch.compile(backend="kiln")`."""

from kiln._compile import compile
from kiln._errors import KilnError, KilnIndexError
from kiln._inspection.api import explain, verify
from kiln._package.api import cmake_prefix_path, export, load
from kiln._stats import stats

__all__ = [
    "KilnError",
    "KilnIndexError",
    "cmake_prefix_path",
    "compile",
    "explain",
    "export",
    "load",
    "stats",
    "verify",
]
