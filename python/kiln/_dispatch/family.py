"""How many recordings are worth making for calls that are alike."""

from collections.abc import Sequence

from kiln._base.errors import Complaint
from kiln._dispatch.variant import Variant

MOST_FAMILIES = 64
# With so many that nothing has served, a new one is recorded only when it comes again.
MOST_IDLE_FAMILIES = 8
MOST_VARIANTS = 64
MOST_AWAITING_BACKWARD = 2
# Recordings in a row that could not be replayed, and between which nothing was.
_MOST_REFUSED, _MOST_IN_VAIN = 3, 8
# Each recording beyond the first few must have been paid for by this many replays.
_FREE_RECORDINGS, _FREE_STATIC_RECORDINGS, _REPLAYS_PER_RECORDING = 24, 64, 50


class Family:
    """The calls whose arguments differ only in sizes and numbers."""

    def __init__(self, is_static: bool) -> None:
        # Set once no more of its calls are recorded.
        self.is_settled = False
        self._is_static = is_static
        self._recordings = self._refused = self._in_vain = self._replays = 0

    def is_spent(self, variants: Sequence[Variant], has_new_sizes: bool) -> bool:
        """Whether one more recording is unlikely to pay."""
        replays = sum(variant.hits for variant in variants)
        # Sizes that stay fixed each need a recording before any can recur.
        if replays != self._replays or (self._is_static and has_new_sizes):
            self._in_vain, self._replays = 0, replays
        free = _FREE_STATIC_RECORDINGS if self._is_static else _FREE_RECORDINGS
        affordable = free + replays // _REPLAYS_PER_RECORDING
        return self._in_vain >= _MOST_IN_VAIN or self._recordings >= affordable

    def note_recording(self) -> None:
        self._recordings += 1
        self._in_vain += 1
        self._refused = 0

    def is_worth_another_try(self, complaint: Complaint) -> bool:
        """After a recording that cannot be replayed."""
        self._refused += 1
        return complaint.may_pass and self._refused < _MOST_REFUSED
