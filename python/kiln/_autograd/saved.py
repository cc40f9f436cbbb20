"""Holds the values that a replayed call has saved, for its backward passes.

`take` gives None once they have been freed, and raises if one that the pass needs has been changed.
"""

from collections.abc import Collection
from typing import Any

import torch

from kiln._private import autograd, eager


def _unless_changed(tensors: list[Any], versions: list[int], needed: Collection[int]) -> list[Any]:
    if any(eager.version_of(tensors[k]) != versions[k] for k in needed):
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            "inplace operation, since the compiled function saved it"
        )
    return list(tensors)


class SavedByAutograd:
    """Autograd frees them all after a pass, and applies the caller's hooks."""

    __slots__ = ("_is_freed", "_versions")

    def __init__(self, node: Any, tensors: list[torch.Tensor]) -> None:
        node.save_for_backward(*tensors)
        self._versions, self._is_freed = eager.versions_of(tensors), False

    def take(self, node: Any, needed: Collection[int]) -> list[Any] | None:
        if self._is_freed or not self._versions:
            return None if self._versions else []
        try:
            return list(node.saved_tensors)
        except RuntimeError:
            if autograd.saves_through_hooks(node):
                raise
        # Only another kind of pass may need the one that has changed.
        return _unless_changed(autograd.saved_unchecked(node), self._versions, needed)

    def end_pass(self, node: Any, _is_final: bool) -> None:
        """Call this in a pass that does not retain the graph."""
        self._is_freed = True
        node.maybe_clear_saved_tensors()


class SavedForManyPasses:
    """Eager frees and checks only what each pass needs, and so does this."""

    __slots__ = ("_tensors", "_versions")

    def __init__(self, _node: Any, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._versions = tensors, eager.versions_of(tensors)

    def take(self, _node: Any, needed: Collection[int]) -> list[Any] | None:
        if len(self._tensors) != len(self._versions):
            return None
        return _unless_changed(self._tensors, self._versions, needed)

    def end_pass(self, _node: Any, is_final: bool) -> None:
        if is_final:
            self._tensors = []
