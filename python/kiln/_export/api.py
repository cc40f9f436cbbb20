"""The public calls. Only exporting needs PyTorch, so that is imported late."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kiln import _native
from kiln._loading.load import LoadedModel
from kiln._loading.summary import Summary


def export(
    source: Any,
    args: Any = None,
    *,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    target: str | Sequence[str] | None = None,
) -> Summary:
    """Writes one file that runs from Python, C or C++, and says what it holds and needs.

    source: a module, an ExportedProgram, or the path of a saved .pt2 file.
    args, kwargs, dynamic_shapes: for a module, as torch.export takes them.
    target: CPU levels such as "x86-64-v3", a GPU architecture such as "sm_90", or both.
    """
    from kiln._export.export import export

    return export(source, args, kwargs, path, dynamic_shapes, target)


def load(path: str | os.PathLike[str], *, gpu: int | None = None) -> LoadedModel:
    """A package holds native code, so load only those that you would trust as a library.

    `gpu` is the index of a CUDA device, for all that was exported on one.
    """
    return LoadedModel(path, gpu)


def cmake_prefix_path() -> str:
    """What to add to CMAKE_PREFIX_PATH for find_package(kiln)."""
    return str(Path(_native.__file__).parent)
