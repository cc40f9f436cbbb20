"""Turns the masks that index a tensor into positions, as eager does below the dispatcher.

Only finding those then goes to PyTorch, once for each mask, and the reads and writes can be fused.
A backward pass uses the forward's positions, and so waits for no size.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kiln._private import core
from kiln._symbolic import numbers

_aten = torch.ops.aten
OVERLOADS = frozenset(
    own.default for own in (_aten.index_put, _aten.index_put_, _aten._index_put_impl_)
) | {_aten.index.Tensor}


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype is torch.bool


def are_worth_replacing(arguments: Sequence[Any]) -> bool:
    """It leaves a mask that does not fit to eager's own error."""
    source, indices, *rest = arguments
    # One value is put in place without counting.
    if not any(map(_is_mask, indices)) or (rest and all(map(numbers.is_one, rest[0].shape))):
        return False
    dim = 0
    for index in indices:
        if index is not None and (index.dtype is torch.uint8 or index.device != source.device):
            return False
        count = index.dim() if _is_mask(index) else 1
        if _is_mask(index) and (not count or index.shape != source.shape[dim : dim + count]):
            return False
        dim += count
    return not source.is_meta


def places_of(indices: Sequence[Any]) -> list[Any]:
    """It needs tensors with no symbolic sizes."""
    return [(x.shape, x.stride(), x.storage_offset()) if _is_mask(x) else None for x in indices]


class Masks:
    def __init__(self) -> None:
        # By storage, each mask whose positions have been found.
        self._known: dict[int, list[tuple[Any, torch.Tensor]]] = {}

    def forget(self, written: Sequence[torch.Tensor]) -> None:
        for tensor in written if self._known else ():
            if tensor.layout is torch.strided:
                self._known.pop(core.storage_address(tensor), None)

    def replaced(self, indices: Sequence[Any], places: Sequence[Any]) -> list[Any]:
        """Call it under the tape's mode. `places` is what `places_of` gives for the indices."""
        positions: list[Any] = []
        for index, place in zip(indices, places, strict=True):
            if not _is_mask(index):
                positions.append(index)
                continue
            known = self._known.setdefault(core.storage_address(index), [])
            found = next((rows for other, rows in known if other == place), None)
            if found is None:
                known.append((place, found := index.nonzero()))
            positions += [found.select(1, dim) for dim in range(index.dim())]
        return positions
