"""Kiln compiles PyTorch programs: `kiln.compile(model)`, or `torch.compile(backend="kiln")`."""

from kiln._base.errors import KilnError, KilnIndexError
from kiln._base.stats import stats
from kiln._compile.api import compile
from kiln._export.api import cmake_prefix_path, export, load
from kiln._inspection.api import explain, verify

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
