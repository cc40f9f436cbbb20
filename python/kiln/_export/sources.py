"""Makes an ExportedProgram of whatever kiln.export is given."""

import os
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from kiln._base.errors import KilnError
from kiln._export.structure import Record
from kiln._private import exporting

# In the JSON of a TreeSpec, which is itself a string within JSON.
_TYPE_NAME = re.compile(r'\\"type\\": \\"([\w.]+)\\"')


def _widened(tensor: torch.Tensor, shape: Any) -> torch.Tensor:
    """torch.export would fix a dynamic size at 1 if the example had that."""
    for dim, size in shape.items() if isinstance(shape, dict) else enumerate(shape or ()):
        is_fixed = size is None or isinstance(size, int) or size == torch.export.Dim.STATIC
        if not is_fixed and dim < tensor.dim() and tensor.shape[dim] == 1:
            tensor = torch.cat([tensor] * max(2, getattr(size, "min", None) or 0), dim)
    return tensor.contiguous()


def _from_module(
    module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None, shapes: Any
) -> ExportedProgram:
    if args is None and kwargs is None:
        raise TypeError("kiln.export needs example arguments for a module")
    if isinstance(args, Mapping):
        args, kwargs = (), {**args, **(kwargs or {})}
    given = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    link = getattr(type(module), "_kiln_link", None)
    module = link.original if link else module
    given, named = exporting.map_with_shapes(_widened, module, given, dict(kwargs or {}), shapes)
    with torch.no_grad():
        return torch.export.export(module, given, named, dynamic_shapes=shapes)


def _from_file(path: str) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            texts = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    except zipfile.BadZipFile:
        raise KilnError(f"{path} is not a .pt2 file that torch.export.save wrote") from None
    names = [name for text in texts for name in _TYPE_NAME.findall(text.decode(errors="replace"))]
    with exporting.stand_ins_for([n for n in names if n != "collections.namedtuple"], Record):
        return torch.export.load(path)


def exported_program(
    source: Any, args: Any, kwargs: Mapping[str, Any] | None, shapes: Any
) -> ExportedProgram:
    if isinstance(source, torch.nn.Module):
        return _from_module(source, args, kwargs, shapes)
    if not isinstance(source, ExportedProgram | str | os.PathLike):
        kind = type(source).__name__
        raise TypeError(
            f"kiln.export takes a module, an ExportedProgram or a .pt2 file, not {kind}"
        )
    if args is not None or kwargs is not None or shapes is not None:
        raise TypeError("an exported program has its own example arguments and dynamic shapes")
    return source if isinstance(source, ExportedProgram) else _from_file(os.fspath(source))
