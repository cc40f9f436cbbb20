"""Opens a package, and says what it holds."""

import os
import textwrap
from dataclasses import dataclass
from typing import Any

import torch

from kiln import _native
from kiln._base.errors import KilnError


def open_package(path: str | os.PathLike[str]) -> tuple[_native.Package, torch.Tensor]:
    """And the mapped bytes, which it points into."""
    name, size = os.fspath(path), os.path.getsize(path)
    if not os.path.isfile(name) or not size:
        raise KilnError(f"{name}: this is not a Kiln package")
    storage: Any = torch.UntypedStorage.from_file(name, False, size)
    mapped = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    try:
        return _native.Package(mapped.data_ptr(), size), mapped
    except KilnError as error:
        raise KilnError(f"{name}: {error}") from None


@dataclass(frozen=True)
class Summary:
    """Inputs and outputs are described by name. `libtorch_ops` need the libtorch host."""

    path: str
    file_bytes: int
    targets: tuple[str, ...]
    inputs: dict[str, str]
    outputs: dict[str, str]
    mutable_buffers: tuple[str, ...]
    kernel_steps: int
    libtorch_ops: tuple[str, ...]

    @property
    def needs_libtorch(self) -> bool:
        return bool(self.libtorch_ops)

    def __str__(self) -> str:
        host = f"needs the libtorch host, for {', '.join(self.libtorch_ops)}"
        buffers = ", ".join(self.mutable_buffers)
        return "\n".join(
            (
                f"{self.path}: {self.file_bytes:,} bytes, for {' and '.join(self.targets)}",
                *(f"input {name}: {text}" for name, text in self.inputs.items()),
                *(f"output {name}: {text}" for name, text in self.outputs.items()),
                *textwrap.wrap(f"mutable buffers: {buffers}" if buffers else "", 100),
                f"kernel steps: {self.kernel_steps}",
                host if self.needs_libtorch else "runs on libkiln_runtime alone",
            )
        )


def summarize(path: str | os.PathLike[str]) -> Summary:
    package, mapped = open_package(path)
    gpus = [f"sm_{package.gpu_architecture}"] if package.gpu_architecture else []
    return Summary(
        os.fspath(path),
        mapped.numel(),
        (package.cpu_level, *gpus),
        {port[0]: port[1] for port in package.inputs},
        {port[0]: port[1] for port in package.outputs},
        tuple(row[2] for row in package.sources if row[0] == _native.SourceKind.STATE),
        sum(is_kernel for _, is_kernel in package.program().steps()),
        tuple(package.pytorch_ops),
    )
