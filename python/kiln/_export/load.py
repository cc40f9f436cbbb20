"""kiln.load."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import torch

from kiln._base import locks
from kiln._base.errors import KilnError
from kiln._base.options import Options
from kiln._export import elements, structure
from kiln._export.summary import open_package
from kiln._native import SourceKind
from kiln._private import eager
from kiln._programs.compiler import ProgramCompiler


def _is_defined(op: str) -> bool:
    found: Any = torch.ops
    for part in op.split("."):
        found = getattr(found, part, None)
    return found is not None


class LoadedModel:
    """A package as a callable, with the arguments and the result of what was exported."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        package = open_package(path)
        package.check_machine()
        for name in package.pytorch_ops:
            if not _is_defined(name):
                raise KilnError(f"PyTorch has no op {name}. Import what defines it first.")
        self._package, self._structures = package, json.loads(package.structure)
        self.input_names = [port[0] for port in package.inputs]
        self.output_names = [port[0] for port in package.outputs]
        self._arguments: list[Any] = []
        self._inputs: list[tuple[int, int]] = []
        self._sizes: list[tuple[int, int]] = []
        self._state: list[tuple[torch.Tensor, torch.Tensor]] = []  # and its first value
        self._place_weights()
        # Calls that write to the same buffers take turns.
        self._turn = locks.new_lock() if self._state else contextlib.nullcontext()
        constants = [elements.read(*constant) for constant in package.constants]
        self._program = ProgramCompiler(Options()).load(package.program(), constants)

    @torch.inference_mode(False)
    def _place_weights(self) -> None:
        placed: dict[Any, torch.Tensor] = {}
        file = self._package.file
        for k, row in enumerate(self._package.sources):
            kind, number, _, element, address, size, cuda_index, sizes, strides = row
            if kind in (SourceKind.INPUT, SourceKind.SIZE):
                (self._inputs if kind == SourceKind.INPUT else self._sizes).append((k, number))
                self._arguments.append(None)
                continue
            start, device = address - file.data_ptr(), elements.device_at(cuda_index)
            stored = file[start : start + size]
            if kind == SourceKind.STATE:
                self._state.append((memory := stored.to(device, copy=True), stored))
            elif (memory := placed.get((start, size, device))) is None:  # type: ignore[assignment]
                memory = placed[start, size, device] = stored.to(device)
            self._arguments.append(memory.view(elements.DTYPES[element]).as_strided(sizes, strides))
        self._package.forget_gpu_weights()

    def reset(self) -> None:
        """Gives the mutable buffers the values that they were exported with."""
        with self._turn:
            for memory, stored in self._state:
                memory.copy_(stored)

    def example_inputs(self) -> list[torch.Tensor]:
        """Zeros, of the sizes that it was exported with."""
        return [
            torch.zeros(
                sizes, dtype=elements.DTYPES[element], device=elements.device_at(cuda_index)
            )
            for _, _, element, cuda_index, sizes in self._package.inputs
        ]

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """On tensors in the order of `input_names`. Gives those of `output_names`."""
        names = [*self.input_names, *["an input"] * len(inputs)]
        described = [
            (*elements.type_and_device(n, x), x.shape) for n, x in zip(names, inputs, strict=False)
        ]
        sizes, arguments = self._package.check_inputs(described), self._arguments.copy()  # type: ignore[arg-type]
        for position, number in self._inputs:
            arguments[position] = inputs[number]
        for position, number in self._sizes:
            arguments[position] = sizes[number]
        with self._turn, eager.as_recorded():
            outputs = self._program.run(arguments)
        if isinstance(outputs, int):
            raise KilnError("an op returned other sizes than it was exported with")
        return [output.detach() for output in outputs]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wanted = self._structures["arguments"]
        names = wanted["keys"]
        given = dict(zip(names, args, strict=False))
        if len(args) > len(names) or given.keys() & kwargs.keys() or kwargs.keys() - set(names):
            raise TypeError(f"the model takes ({', '.join(names)}), each once")
        given |= kwargs
        inputs: list[torch.Tensor] = []
        for name, node in zip(names, wanted["items"], strict=True):
            if name in given:
                inputs += structure.take_apart(node, given[name], name)
            elif "constant" not in node:
                raise TypeError(f"the model's argument {name!r} is missing")
        return structure.build(self._structures["result"], self.run(inputs))
