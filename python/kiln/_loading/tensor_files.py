"""Reads and writes the files of `kiln run`, each with its own library."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kiln._base.errors import KilnError
from kiln._loading import arrays


def _read_numpy(path: Path) -> Any:
    content = np.load(path, allow_pickle=False)
    return content if isinstance(content, np.ndarray) else dict(content)


def _safetensors() -> Any:
    """Only its PyTorch side has bfloat16, and a package with that has imported PyTorch."""
    if "torch" in sys.modules:
        from safetensors import torch as side
    else:
        from safetensors import numpy as side  # type: ignore[no-redef]
    return side


def _read_pytorch(path: Path) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True)


def _as_arrays(outputs: Mapping[str, Any]) -> dict[str, Any]:
    on_cpu = {name: x.cpu() if arrays.is_pytorchs(x) else x for name, x in outputs.items()}
    return {name: arrays.as_array(name, x) for name, x in on_cpu.items()}


def _as_tensors(outputs: Mapping[str, Any]) -> dict[str, Any]:
    import torch

    return {name: torch.as_tensor(x).cpu().contiguous() for name, x in outputs.items()}


def _write_npy(path: Path, outputs: Mapping[str, Any]) -> None:
    """Several outputs get a file each."""
    for name, array in _as_arrays(outputs).items():
        own = path.with_stem(f"{path.stem}.{name.replace('/', '_')}")
        with (path if len(outputs) == 1 else own).open("wb") as file:
            np.save(file, array)


def _write_npz(path: Path, outputs: Mapping[str, Any]) -> None:
    named = _as_arrays(outputs)
    with path.open("wb") as file:
        np.savez(file, **named)


def _write_safetensors(path: Path, outputs: Mapping[str, Any]) -> None:
    if "torch" in sys.modules:
        dense = _as_tensors(outputs)
    else:
        dense = {name: np.asarray(x, order="C") for name, x in outputs.items()}
    _safetensors().save_file(dense, path)


def _write_pytorch(path: Path, outputs: Mapping[str, Any]) -> None:
    import torch

    torch.save(_as_tensors(outputs), path)


Writer = Callable[[Path, Mapping[str, Any]], None]
_FORMATS: dict[str, tuple[Callable[[Path], Any], Writer]] = {
    ".npy": (_read_numpy, _write_npy),
    ".npz": (_read_numpy, _write_npz),
    ".safetensors": (lambda path: _safetensors().load_file(path), _write_safetensors),
    ".pt": (_read_pytorch, _write_pytorch),
}
ENDINGS = ", ".join(_FORMATS)


def _format_of(path: Path) -> tuple[Callable[[Path], Any], Writer]:
    if path.suffix.lower() not in _FORMATS:
        raise KilnError(f"the name {path} must end in one of {ENDINGS}")
    return _FORMATS[path.suffix.lower()]


def read(path: Path) -> Any:
    """Gives what the file holds: one tensor, a sequence of them, or a mapping from their names."""
    reader, _ = _format_of(path)
    try:
        return reader(path)
    except Exception as error:
        raise KilnError(f"cannot read {path}: {error}") from None


def writer_for(path: Path) -> Writer:
    return _format_of(path)[1]
