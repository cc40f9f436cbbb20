"""Runs a package on the C runtime, in a process that has no PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kiln import _native
from kiln._base import stats
from kiln._loading import arrays


class NumpyRunner:
    def __init__(self, model: _native.Model, ports: Sequence[arrays.Port]) -> None:
        model.load_weights()
        self._model, self._ports, self._instance = model, ports, _native.Instance(model)

    def take_weights(self) -> None:
        """The instance finds the model's new weights by itself."""

    def reset(self) -> None:
        self._instance.reset()

    def example_inputs(self) -> list[Any]:
        return [np.zeros(port.example_sizes, port.numpy_dtype) for port in self._ports]

    def place(self, inputs: Sequence[Any]) -> list[Any]:
        return list(map(arrays.as_input, self._ports, inputs))

    def run(self, inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
        given = self.place(inputs)
        *_, sizes = self._model.choose_variant(list(map(arrays.describe, given)))
        outputs = self._instance.run(given)
        stats.count("compiled_runs")
        like = next(filter(arrays.is_pytorchs, inputs), None)
        return outputs if like is None else list(map(_as_tensor, outputs)), sizes


def _as_tensor(array: arrays.Array) -> Any:
    import torch

    return torch.from_numpy(array)
