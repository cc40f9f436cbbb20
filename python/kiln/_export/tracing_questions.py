"""Answers a model that asks whether it is being compiled or exported.

A yes makes libraries leave out the shortcuts that they choose by looking at data, which a package
needs. But some then also swap an op that Dynamo lacks for a custom one, which needs Python.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

import torch

from kiln._base import places

# Libraries ask through helpers of their own, so a question is known by several frames.
_FRAMES = 3
Question = tuple[tuple[CodeType, int], ...]


class TracingQuestions:
    """For one recording. The `denied` questions get a no, and so do all unless it `is_told`.

    `askers` gets the files that ask any.
    """

    def __init__(self, is_told: bool, denied: Collection[Question], askers: set[str]) -> None:
        self._is_told = is_told
        self._denied, self._askers, self._thread = denied, askers, threading.get_ident()
        self._is_compiling: Callable[[], bool] = torch.compiler.is_compiling
        self._is_exporting: Callable[[], bool] = torch.compiler.is_exporting
        self._latest: Question | None = None
        self.before_custom_ops: set[Question] = set()

    def shadows(self) -> dict[int, Any]:
        return {
            id(self._is_compiling): self._answer_is_compiling,
            id(self._is_exporting): self._answer_is_exporting,
        }

    def _answer_is_compiling(self) -> bool:
        if threading.get_ident() != self._thread:
            return self._is_compiling()
        frames = itertools.islice(places.frames(), 1, 1 + _FRAMES)
        self._latest = tuple((frame.f_code, frame.f_lineno) for frame in frames)
        self._askers.add(self._latest[0][0].co_filename)
        return self._is_told and self._latest not in self._denied

    def _answer_is_exporting(self) -> bool:
        self._askers.add(sys._getframe(1).f_code.co_filename)
        return self._is_exporting()

    def note_custom_op(self) -> None:
        if self._latest and self._is_told:
            self.before_custom_ops.add(self._latest)
