"""A program whose work on its weights alone is done once, by another."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from kiln import _native
from kiln._private import eager


class FrozenProgram:
    """Each program comes with where its arguments are: among the caller's, or ~k for folded k."""

    def __init__(
        self,
        folding: _native.Program,
        weights: Sequence[int],
        rest: _native.Program,
        sources: Sequence[int],
    ) -> None:
        self._folding, self._weights, self._rest, self._sources = folding, weights, rest, sources
        self.steps, self.result_order = rest.steps, rest.result_order
        self.notes = rest.notes
        # By first weight, since one program may serve each layer of a model.
        self._folded: Any = WeakTensorKeyDictionary() if weights else {}

    def run(self, arguments: list[Any]) -> Any:
        weights = [arguments[k] for k in self._weights]
        key = weights[0] if weights else None
        stamps = [(x.data_ptr(), eager.version_of(x)) for x in weights]
        known, folded = self._folded.get(key, (None, None))
        if known != stamps:
            with torch.inference_mode(False):
                folded = cast("list[torch.Tensor]", self._folding.run(weights))
            devices = {x.device for x in folded if x.is_cuda}
            # What a user's CUDA graph has captured has not been computed yet.
            if not devices or not torch.cuda.is_current_stream_capturing():
                for device in devices:
                    torch.cuda.current_stream(device).synchronize()
                self._folded[key] = stamps, folded
        given = [arguments[k] if k >= 0 else folded[~k] for k in self._sources]
        arguments.clear()
        return self._rest.run(given)
