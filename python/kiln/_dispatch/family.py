"""How many recordings are worth making for calls that are alike."""

from collections.abc import Mapping, Sequence

import torch

from kiln._base import places
from kiln._base.errors import Complaint, Remedy
from kiln._dispatch import changes
from kiln._dispatch.variant import Variant

MOST_FAMILIES = 64
MOST_VARIANTS = 8  # for one set of arguments
MOST_AWAITING_BACKWARD = 2
# Sizes and numbers may take this many values, or the second figure if they are to stay static.
_MOST_SHAPES, _MOST_STATIC_SHAPES = 2, 64
# They may take more while they recur, since a recording costs far less than a trace.
_MOST_RECURRING_SHAPES, _REPLAYS_PER_SHAPE = 16, 16
# Recordings in a row that could not be replayed, and that never were.
_MOST_REFUSED, _MOST_UNUSED = 3, 6
# Each recording beyond the first few must have been paid for by this many replays.
_FREE_RECORDINGS, _REPLAYS_PER_RECORDING = 96, 50


class Family:
    """The calls whose arguments differ only in sizes and numbers."""

    def __init__(self, is_static: bool) -> None:
        # Those of its arguments that have been recorded.
        self.keys: set[bytes] = set()
        # Set once no more of its calls are recorded.
        self.remedy: Remedy | None = None
        # Each tensor's sizes, with None for those that have changed; until Dynamo has been told.
        self.sizes: list[list[int | None]] = []
        self._is_static = is_static
        self._recordings = self._refused = self._unused = 0
        self._latest: Variant | None = None

    def note_sizes(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._is_static:
            return
        if [len(sizes) for sizes in self.sizes] != [x.dim() for x in tensors]:
            self.sizes = [list(x.shape) for x in tensors]
        self.sizes = [
            [old if old == new else None for old, new in zip(sizes, x.shape, strict=True)]
            for sizes, x in zip(self.sizes, tensors, strict=True)
        ]

    def _is_idle(self, key: bytes) -> bool:
        return self._latest is not None and not self._latest.hits and key in self.keys

    def objection(self, key: bytes, variants: Mapping[bytes, list[Variant]]) -> Complaint | None:
        """Why a call with these arguments is not to be recorded."""
        replays = sum(variant.hits for own in self.keys for variant in variants.get(own, ()))
        recurring = min(replays // _REPLAYS_PER_SHAPE + 1, _MOST_RECURRING_SHAPES)
        most_shapes = _MOST_STATIC_SHAPES if self._is_static else max(_MOST_SHAPES, recurring)
        if key not in self.keys and len(self.keys) >= most_shapes:
            reason = "its arguments' sizes or numbers keep changing"
            return Complaint(reason, places.current_line(), Remedy.DYNAMO)
        is_in_vain = self._unused >= _MOST_UNUSED and self._is_idle(key)
        if is_in_vain or self._recordings > _FREE_RECORDINGS + replays // _REPLAYS_PER_RECORDING:
            return changes.since(variants.get(key, []), "keeps changing")
        return None

    def add(self, key: bytes, variant: Variant) -> None:
        self._recordings += 1
        self._unused = self._unused + 1 if self._is_idle(key) else 1
        self._refused, self._latest = 0, variant
        self.keys.add(key)

    def is_worth_another_try(self, complaint: Complaint) -> bool:
        """After a recording that cannot be replayed."""
        self._refused += 1
        return complaint.may_pass and self._refused < _MOST_REFUSED

    def settle(self, remedy: Remedy) -> None:
        self.remedy, self._latest = remedy, None
