"""Reads and writes .npy and safetensors files. Neither needs more than its header explained."""

import ast
import ctypes
import json
import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from kiln._base.errors import KilnError

# Each dtype's name in safetensors, and in NumPy.
_NAMES = {
    torch.bool: ("BOOL", "b1"),
    torch.uint8: ("U8", "u1"),
    torch.int8: ("I8", "i1"),
    torch.int16: ("I16", "i2"),
    torch.int32: ("I32", "i4"),
    torch.int64: ("I64", "i8"),
    torch.float16: ("F16", "f2"),
    torch.bfloat16: ("BF16", None),
    torch.float32: ("F32", "f4"),
    torch.float64: ("F64", "f8"),
    torch.complex64: ("C64", "c8"),
    torch.complex128: (None, "c16"),
}
_SAFETENSORS, _NUMPY = 0, 1
_NPY_MAGIC = b"\x93NUMPY"


def _dtype_named(name: str, form: int) -> torch.dtype:
    for dtype, names in _NAMES.items():
        if names[form] == name:
            return dtype
    raise ValueError(f"its dtype {name} is not one that a package takes")


def _name_of(tensor: torch.Tensor, form: int) -> str:
    if (name := _NAMES[tensor.dtype][form]) is None:
        other = (".npy", "safetensors")[form]
        raise KilnError(f"that format has no {tensor.dtype}. Write {other} instead.")
    return name


def _tensor(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if min(shape, default=0) < 0 or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"it has {len(data)} bytes for a tensor of {dtype} {list(shape)}")
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(tuple(shape))


def _write(path: Path, header: bytes, tensors: Iterable[torch.Tensor]) -> None:
    with path.open("wb") as file:
        file.write(header)
        for tensor in tensors:
            dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            file.write((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def _read_npy(data: bytes) -> torch.Tensor:
    if not data.startswith(_NPY_MAGIC):
        raise ValueError("it does not start as a .npy file does")
    length_format = "<H" if data[6] == 1 else "<I"
    start = 8 + struct.calcsize(length_format)
    end = start + struct.unpack_from(length_format, data, 8)[0]
    header = ast.literal_eval(data[start:end].decode().strip())
    if not re.fullmatch(r"[<|=]\w+", header["descr"]):
        raise ValueError(f"its dtype {header['descr']} is not little-endian numbers")
    dtype, shape = _dtype_named(header["descr"][1:], _NUMPY), header["shape"]
    if not header["fortran_order"]:
        return _tensor(data[end:], dtype, shape)
    return _tensor(data[end:], dtype, shape[::-1]).permute(list(range(len(shape)))[::-1])


def _read_safetensors(data: bytes) -> dict[str, torch.Tensor]:
    end = 8 + struct.unpack_from("<Q", data)[0]
    header, body = json.loads(data[8:end]), data[end:]
    return {
        name: _tensor(
            body[slice(*one["data_offsets"])],
            _dtype_named(one["dtype"], _SAFETENSORS),
            one["shape"],
        )
        for name, one in header.items()
        if name != "__metadata__"
    }


def read(path: Path) -> torch.Tensor | dict[str, torch.Tensor]:
    """One tensor from a .npy file, or named ones from any other."""
    data = path.read_bytes()
    try:
        return _read_npy(data) if path.suffix.lower() == ".npy" else _read_safetensors(data)
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, struct.error) as error:
        raise KilnError(f"cannot read {path}: {error}") from None


def write_npy(path: Path, tensor: torch.Tensor) -> None:
    fields = {
        "descr": "<" + _name_of(tensor, _NUMPY),
        "fortran_order": False,
        "shape": tuple(tensor.shape),
    }
    header = repr(fields).encode()
    header += b" " * (-(len(header) + 11) % 64) + b"\n"
    _write(path, _NPY_MAGIC + b"\x01\x00" + struct.pack("<H", len(header)) + header, [tensor])


def write_safetensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    # The widest first, which keeps each aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries, offset = {}, 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        entries[name] = {
            "dtype": _name_of(tensor, _SAFETENSORS),
            "shape": list(tensor.shape),
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    _write(path, struct.pack("<Q", len(header)) + header, [tensor for _, tensor in ordered])
