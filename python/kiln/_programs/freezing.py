"""A program whose work on its weights alone is done once, by another."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from kiln import _native
from kiln._base import locks
from kiln._base.errors import CannotBuild
from kiln._programs import write_marks


class FrozenProgram:
    """Each program comes with where its arguments are: among the caller's, or ~k for folded k.

    `build_whole` gives one that folds nothing, for weights whose changes could not be seen.
    """

    def __init__(
        self,
        folding: _native.Program,
        weights: Sequence[int],
        rest: _native.Program,
        sources: Sequence[int],
        build_whole: Callable[[], _native.Program],
    ) -> None:
        self._folding, self._weights, self._rest, self._sources = folding, weights, rest, sources
        self._build_whole, self._building = build_whole, locks.new_lock()
        self._whole: _native.Program | None = None
        self._has_tried_whole = False
        self._latest = rest  # to which the number of a missed step refers
        # By first weight, since one program may serve each layer of a model.
        self._folded: Any = WeakTensorKeyDictionary() if weights else {}

    def steps(self) -> list[tuple[str, bool]]:
        return self._latest.steps()

    def notes(self) -> list[Any]:
        return self._latest.notes()

    def run(self, arguments: list[Any]) -> Any:
        weights = [arguments[k] for k in self._weights]
        key = weights[0] if weights else None
        known, folded = self._folded.get(key, (None, None))
        if known is None or known != write_marks.stamps(weights):
            stamps = write_marks.mark(weights)
            if stamps is None and (whole := self._whole_program()):
                self._folded.pop(key, None)
                self._latest = whole
                return whole.run(arguments)
            with torch.inference_mode(False):
                folded = cast("list[torch.Tensor]", self._folding.run(weights))
            self._folded[key] = stamps, folded
        given = [arguments[k] if k >= 0 else folded[~k] for k in self._sources]
        arguments.clear()
        self._latest = self._rest
        return self._rest.run(given)

    def _whole_program(self) -> _native.Program | None:
        """None if it cannot be built. Folding on every call then gives the same results."""
        with self._building:
            if not self._has_tried_whole:
                self._has_tried_whole = True
                with contextlib.suppress(CannotBuild):
                    self._whole = self._build_whole()
        return self._whole
