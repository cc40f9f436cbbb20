"""Generators, and the draws that checkpointing repeats by rewinding one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kiln._recording import ops


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    index = device.index if device.index is not None else torch.cuda.current_device()
    return torch.cuda.default_generators[index]


def generator_of(op: ops.Op, arguments: Sequence[Any]) -> torch.Generator:
    named = {own.name: value for own, value in zip(op.parameters, arguments, strict=True)}
    if named.get("generator") is not None:
        given: torch.Generator = named["generator"]
        return given
    devices = [named.get("device"), *(tensor.device for tensor in ops.tensors_in(arguments))]
    return default_generator(next(filter(None, devices), torch.device("cpu")))


def swap_state(generator: torch.Generator, state: torch.Tensor) -> torch.Tensor:
    previous = generator.get_state()
    generator.set_state(state)
    return previous


class Snapshot:
    def __init__(self, generators: Iterable[torch.Generator]) -> None:
        self._states = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)
