"""Kiln compiles PyTorch programs: `kiln.compile(model)`, or `torch.compile(backend="kiln")`."""

import sys
from typing import TYPE_CHECKING, Any

from kiln._base.errors import KilnError, KilnIndexError
from kiln._base.stats import stats
from kiln._export.api import cmake_prefix_path, export, load

# These import PyTorch, which a program that only runs packages need not wait for.
if TYPE_CHECKING or "torch" in sys.modules:
    from kiln._compile.api import compile
    from kiln._inspection.api import explain, verify
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'kiln' has no attribute {name!r}")
        from kiln._compile.api import compile
        from kiln._inspection.api import explain, verify

        globals().update(compile=compile, explain=explain, verify=verify)
        globals().pop("__getattr__", None)
        return globals()[name]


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
