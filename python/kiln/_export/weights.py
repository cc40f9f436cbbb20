"""The tensors that a package stores, and the names under which new ones can replace them."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._loading import elements
from kiln._private import core, eager


def _is_plain(tensor: torch.Tensor) -> bool:
    return core.is_plain_tensor(tensor) and not eager.dispatches_itself(tensor)


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@dataclasses.dataclass
class _Weight:
    tensor: torch.Tensor
    is_written: bool = False


class Weights:
    """`named` are the model's parameters and buffers. New weights need not have the `optional`."""

    def __init__(self, named: Mapping[str, torch.Tensor], optional: Collection[str]) -> None:
        self.named = {name: x for name, x in named.items() if _is_plain(x)}
        self._optional = optional
        self._all: list[_Weight] = []
        self._numbers: dict[Any, int] = {}
        # What a package that is being written points at.
        self._held: dict[Any, torch.Tensor] = {}

    def number_of(self, tensor: torch.Tensor, is_written: bool = False) -> int:
        number = self._number(_memory_of(tensor), tensor)
        self._all[number].is_written |= is_written
        return number

    def number_of_literal(self, tensor: torch.Tensor) -> int:
        """Each recording makes its literals anew."""
        content = tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
        return self._number((tensor.device, content, *_memory_of(tensor)[2:]), tensor)

    def may_be_written(self) -> list[torch.Tensor]:
        buffers = [x for x in self.named.values() if not isinstance(x, torch.nn.Parameter)]
        written = [weight.tensor for weight in self._all if weight.is_written]
        return list({_memory_of(x): x for x in buffers + written}.values())

    def _number(self, key: Any, tensor: torch.Tensor) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._all)
            self._all.append(_Weight(tensor.detach()))
        return self._numbers[key]

    def add_to(self, package: _native.Package, used: Sequence[int]) -> None:
        names = defaultdict(list)
        for name, tensor in self.named.items():
            names[_memory_of(tensor)].append(name)
        weights = [self._all[number] for number in used]
        for weight in weights:
            self._add(package, weight, names.pop(_memory_of(weight.tensor), []))
        # One that is read through another view of its memory cannot be replaced, nor passed over.
        read = {core.storage_address(weight.tensor) for weight in weights}
        package.unused_names = [
            name
            for own in names.values()
            for name in own
            if core.storage_address(self.named[name]) not in read
        ]

    def _add(self, package: _native.Package, weight: _Weight, names: list[str]) -> None:
        tensor = weight.tensor
        element, cuda_index = elements.type_and_device(names[0] if names else "a constant", tensor)
        last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        span = tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))
        key = span.device, span.data_ptr(), span.nbytes
        if key not in self._held:
            self._held[key] = span.cpu()
        is_optional = weight.is_written or all(name in self._optional for name in names)
        package.add_weight(
            names,
            weight.is_written,
            is_optional,
            element,
            cuda_index,
            tensor.shape,
            tensor.stride(),
            self._held[key].data_ptr(),
            span.nbytes,
        )
