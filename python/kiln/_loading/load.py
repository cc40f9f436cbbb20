"""kiln.load."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kiln import _native
from kiln._base.errors import KilnError
from kiln._loading import arrays, structure
from kiln._loading.numpy_runner import NumpyRunner
from kiln._loading.summary import open_package

if TYPE_CHECKING:
    from kiln._loading.pytorch_runner import PytorchRunner


def _runner_for(package: _native.Package, model: _native.Model) -> "NumpyRunner | PytorchRunner":
    """Once PyTorch is there, threads of Kiln's own would only compete with its."""
    inputs, outputs = ([*map(arrays.Port._make, own)] for own in (package.inputs, package.outputs))
    suits_numpy = all(x.numpy_dtype and x.cuda_index < 0 for x in inputs + outputs)
    if suits_numpy and not (model.pytorch_ops or model.uses_gpu or "torch" in sys.modules):
        return NumpyRunner(model, inputs)
    from kiln._loading.pytorch_runner import PytorchRunner

    return PytorchRunner(model, inputs, package.mutable_buffers)


def _as_weight(name: str, value: Any) -> Any:
    if arrays.is_pytorchs(value):
        return value.detach().cpu().resolve_conj().resolve_neg()
    return arrays.as_array(name, value)


class LoadedModel:
    """A package as a callable, with the arguments and the result of what was exported.

    It takes PyTorch's tensors, NumPy's arrays or anything with DLPack. It gives tensors if it was
    given any, and else arrays.
    """

    def __init__(self, path: str | os.PathLike[str], gpu: int | None = None) -> None:
        package = open_package(path)
        if gpu is not None:
            package.move_to_gpu(gpu)
        self._model, self._structures = _native.Model(package), json.loads(package.structure)
        self._runner = _runner_for(package, self._model)
        self.input_names = [port[0] for port in package.inputs]
        self.output_names = [port[0] for port in package.outputs]

    def reset(self) -> None:
        """Gives the mutable buffers their first values."""
        self._runner.reset()

    def load_weights(self, weights: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """Copies those of a safetensors file, or tensors named as in the module's state_dict.

        A name that is unknown or missing, or another dtype or shape, is an error that changes
        nothing. A mutable buffer may be left out; otherwise it takes the new value at a reset.
        """
        if isinstance(weights, Mapping):
            self._model.replace_weights(list(weights), [_as_weight(*x) for x in weights.items()])
        else:
            os.stat(weights)
            self._model.read_weights(os.fspath(weights))
        self._runner.take_weights()

    def example_inputs(self) -> list[Any]:
        """Zeros, of the sizes that it was exported with."""
        return self._runner.example_inputs()

    def place(self, inputs: Sequence[Any]) -> list[Any]:
        """Gives the inputs as `run` takes them fastest, on their devices."""
        return self._runner.place(inputs)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """On tensors in the order of `input_names`. Gives those of `output_names`."""
        if len(inputs) != len(self.input_names):
            raise KilnError(f"the model takes {self.input_names}, but got {len(inputs)} inputs")
        return self._runner.run(inputs)[0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wanted = self._structures["arguments"]
        names = wanted["keys"]
        given = dict(zip(names, args, strict=False))
        if len(args) > len(names) or given.keys() & kwargs.keys() or kwargs.keys() - set(names):
            raise TypeError(f"the model takes ({', '.join(names)}), each once")
        given |= kwargs
        inputs: list[Any] = []
        for name, node in zip(names, wanted["items"], strict=True):
            if name in given:
                inputs += structure.take_apart(node, given[name], name)
            elif any(structure.names(node)):
                raise TypeError(f"the model's argument {name!r} is missing")
        return structure.build(self._structures["result"], *self._runner.run(inputs))
