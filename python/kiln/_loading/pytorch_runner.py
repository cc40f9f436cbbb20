"""Runs a package with PyTorch's memory, threads, streams and ops."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from kiln import _native
from kiln._base import locks
from kiln._base.errors import KilnError
from kiln._base.options import Options
from kiln._loading import arrays, elements
from kiln._native import SourceKind
from kiln._private import eager
from kiln._programs.compiler import ProgramCompiler


def _is_defined(op: str) -> bool:
    found: Any = torch.ops
    for part in op.split("."):
        found = getattr(found, part, None)
    return found is not None


def _as_tensor(port: arrays.Port, value: Any) -> torch.Tensor:
    """What is not PyTorch's goes to the port's device."""
    if not isinstance(value, torch.Tensor):
        is_numpy = isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__")
        own = torch.from_numpy(arrays.as_input(port, value)) if is_numpy else from_dlpack(value)
        value = own.to(elements.device_at(port.cuda_index))
    wanted = elements.DTYPES[port.element]
    if value.dtype != wanted and port.holds_integers and value.dtype in elements.INTEGERS:
        port.check_integers(*(map(int, value.aminmax()) if value.numel() else (0, 0)))
        value = value.to(wanted)
    tensor: torch.Tensor = value
    return tensor


class _Variant(NamedTuple):
    program: _native.Program
    sources: list[tuple[SourceKind, int]]
    # Each is an argument's position, with the number of what is passed there.
    inputs: list[tuple[int, int]]
    numbers: list[tuple[int, int]]


def _load(program: _native.Program, sources: Any, spelled: list[tuple[str, str]]) -> _Variant:
    constants = [elements.read(*constant) for constant in spelled]
    inputs, numbers = (
        [(k, number) for k, (kind, number) in enumerate(sources) if kind == wanted]
        for wanted in (SourceKind.INPUT, SourceKind.NUMBER)
    )
    return _Variant(ProgramCompiler(Options()).load(program, constants), sources, inputs, numbers)


class PytorchRunner:
    """`buffers` has the number, the name and the CUDA index of each weight that is written to."""

    def __init__(
        self,
        model: _native.Model,
        ports: Sequence[arrays.Port],
        buffers: Sequence[tuple[int, str, int]],
    ) -> None:
        for name in sorted(model.pytorch_ops):
            if not _is_defined(name):
                raise KilnError(f"PyTorch has no op {name}. Import what defines it first.")
        if model.uses_gpu:
            torch.cuda.init()
        model.load_weights()
        self._model, self._ports, self._buffers = model, ports, buffers
        self._variants = [_load(*variant) for variant in model.variants()]
        self._state: dict[int, torch.Tensor] = {}
        # Calls that write to the same buffers take turns.
        self._turn = locks.new_lock() if buffers else contextlib.nullcontext()
        self.take_weights()

    @torch.inference_mode(False)
    def take_weights(self) -> None:
        stored, folded = self._model.weights_for_pytorch()
        self._first_values = {k: stored[k] for k, _, _ in self._buffers}
        for k, _, cuda_index in self._buffers:
            if k not in self._state:
                self._state[k] = stored[k].to(elements.device_at(cuda_index), copy=True)
            stored[k] = self._state[k]
        tables = {SourceKind.WEIGHT: stored, SourceKind.FOLDED: folded}
        self._arguments: list[list[Any]] = [
            [tables[kind][k] if kind in tables else None for kind, k in variant.sources]
            for variant in self._variants
        ]

    def reset(self) -> None:
        with self._turn:
            for k, memory in self._state.items():
                memory.copy_(self._first_values[k])

    def example_inputs(self) -> list[Any]:
        return self.place(
            [torch.zeros(x.example_sizes, dtype=elements.DTYPES[x.element]) for x in self._ports]
        )

    def place(self, inputs: Sequence[Any]) -> list[Any]:
        return [
            _as_tensor(port, x).to(elements.device_at(port.cuda_index))
            for port, x in zip(self._ports, inputs, strict=True)
        ]

    def run(self, inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
        given = list(map(_as_tensor, self._ports, inputs))
        chosen, numbers, sizes = self._model.choose_variant(
            [
                (*elements.type_and_device(port.name, x), x.shape)
                for port, x in zip(self._ports, given, strict=True)
            ]
        )
        variant, arguments = self._variants[chosen], self._arguments[chosen].copy()
        for position, k in variant.inputs:
            arguments[position] = given[k]
        for position, k in variant.numbers:
            arguments[position] = numbers[k]
        with self._turn, eager.as_recorded():
            outputs = variant.program.run(arguments)
        if isinstance(outputs, int):
            raise KilnError(_native.UNFIT_DATA)
        if inputs and all(map(_is_foreign_on_cpu, inputs)):
            return list(map(_as_array_if_possible, outputs)), sizes
        return [output.detach() for output in outputs], sizes


def _as_array_if_possible(tensor: torch.Tensor) -> Any:
    """NumPy has neither bfloat16 nor the 8-bit floats."""
    has_dtype = arrays.numpy_dtype(elements.TYPES[tensor.dtype]) is not None
    return tensor.numpy(force=True) if has_dtype else tensor


def _is_foreign_on_cpu(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and value.__dlpack_device__()[0] == 1
