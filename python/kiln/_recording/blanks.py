"""Notices native code that fills a new tensor out of the dispatcher's sight.

TorchScript's `torch.tensor` does, and so would a raw kernel. A replay would leave the tensor blank.
"""

from typing import Any

import torch

from kiln._base.errors import Refusal
from kiln._private import core, eager
from kiln._recording import ops


class Blanks:
    """The tensors that have been allocated and not yet used. They are cleared, to show a write."""

    def __init__(self) -> None:
        self._by_storage: dict[int, torch.Tensor] = {}

    def add(self, tensor: torch.Tensor) -> None:
        if tensor.numel() and not tensor.is_meta and core.is_plain_tensor(tensor):
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            self._by_storage[core.storage_address(tensor)] = whole.set_(
                tensor.untyped_storage()
            ).zero_()

    def use(self, operands: Any) -> None:
        for tensor in ops.tensors_in(operands) if self._by_storage else ():
            if eager.has_storage(tensor):
                self._check(self._by_storage.pop(core.storage_address(tensor), None))

    def finish(self) -> None:
        blanks, self._by_storage = self._by_storage, {}
        for whole in blanks.values():
            self._check(whole)

    @staticmethod
    def _check(whole: torch.Tensor | None) -> None:
        if whole is not None and whole.any():
            raise Refusal("native code fills a tensor without PyTorch's dispatcher")
