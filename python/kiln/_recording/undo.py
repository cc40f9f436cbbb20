"""Takes back what a call has done to tensors and generators, so that it can start again."""

import math

import torch

from kiln._private import core
from kiln._recording import effects

# Larger copies are kept in the host's memory, of which there is usually more.
_MOST_BYTES_ON_A_GPU = 1 << 25


class Undo:
    def __init__(self) -> None:
        # Custom ops cannot be taken back, so the second run is answered from this.
        self.log = effects.Log(math.inf)
        self._tensors: dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._generators: dict[torch.Generator, torch.Tensor] = {}
        self._bytes_on_gpus = 0

    def before_write(self, tensor: torch.Tensor) -> None:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._tensors:
            self._bytes_on_gpus += tensor.nbytes * tensor.is_cuda
            device = "cpu" if self._bytes_on_gpus > _MOST_BYTES_ON_A_GPU else tensor.device
            with core.without_modes():
                self._tensors[key] = tensor.data, tensor.data.to(device, copy=True)

    def before_draw(self, generator: torch.Generator, state: torch.Tensor) -> None:
        self._generators.setdefault(generator, state)

    def run(self) -> None:
        with torch.inference_mode():
            for tensor, old in reversed(self._tensors.values()):
                tensor.copy_(old)
        for generator, state in self._generators.items():
            generator.set_state(state)
