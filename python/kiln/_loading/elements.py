"""How a package names dtypes, devices and the other constants of PyTorch."""

from typing import Any

import torch

from kiln._base.errors import KilnError
from kiln._private import core
from kiln._programs import host

# Each has DLPack's code and bits. Only libtorch computes on the complex ones.
TYPES = {dtype: own.dlpack for dtype, own in host.DTYPES.items()} | {
    torch.complex64: (5, 64),
    torch.complex128: (5, 128),
}
DTYPES = {code: dtype for dtype, code in TYPES.items()}
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_NAMED = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


def type_and_device(name: str, tensor: torch.Tensor) -> tuple[tuple[int, int], int]:
    if (
        tensor.dtype not in TYPES
        or not (tensor.is_cpu or tensor.is_cuda)
        or not core.is_plain_tensor(tensor)
    ):
        raise KilnError(
            f"{name} is a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}, and a "
            "package takes only strided tensors of the usual dtypes, on a CPU or a CUDA device"
        )
    return TYPES[tensor.dtype], tensor.device.index if tensor.is_cuda else -1


def device_at(cuda_index: int) -> torch.device:
    return torch.device("cuda", cuda_index) if cuda_index >= 0 else torch.device("cpu")


def spell(constant: Any) -> tuple[str, str] | None:
    """None for what a package cannot hold. An op goes by the name in its call."""
    if isinstance(constant, core.OpOverload):
        return "op", ""
    if isinstance(constant, torch.device):
        return "device", str(constant)
    kind = next((kind for kind, cls in _NAMED.items() if isinstance(constant, cls)), None)
    return (kind, str(constant).removeprefix("torch.")) if kind else None


def read(kind: str, text: str) -> Any:
    if kind not in _NAMED:
        return torch.device(text) if kind == "device" else None
    value = getattr(torch, text, None)
    if not isinstance(value, _NAMED[kind]):
        raise KilnError(f"this PyTorch has no {kind} {text!r}")
    return value
