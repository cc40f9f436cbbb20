"""Ops that ran under other settings than the call began with, and take those along."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kiln import _native
from kiln._private import settings
from kiln._private.settings import Reach
from kiln._recording import ops

# Kiln's own kernels for any other op depend on no library's setting.
_SERVED_BY_LIBRARIES = ("mm", "mv", "dot", "conv", "attention", "rnn")


@dataclass(frozen=True)
class UnderSettings:
    function: Callable[..., Any]
    values: settings.Values

    def __call__(self, *arguments: Any) -> Any:
        return _native.call_within(settings.changes_to(self.values), self.function, arguments, {})


def _can_tell(op: ops.Op, reach: Reach, is_on_gpu: bool) -> bool:
    if op.is_custom or reach is Reach.ALL:
        return True
    if op.signature.is_pointwise or reach is Reach.NO_KERNEL:
        return False
    if reach is Reach.ALL_BUT_POINTWISE:
        return True
    uses_library = not op.is_lowered or any(word in op.name for word in _SERVED_BY_LIBRARIES)
    return uses_library and reach is not (Reach.CPU_LIBRARIES if is_on_gpu else Reach.GPU_LIBRARIES)


class CarriedSettings:
    def __init__(self) -> None:
        # Whether the call has used any setter, even to set what was there.
        self.is_touched = False
        # As the call began, and as its backward pass did.
        self._ambient = [settings.read_all()]
        self._now = self._ambient[0]
        self._changed: list[settings.Setting] | None = []
        self.may_change_unseen = False

    def touch(self, is_unseen: bool = False) -> None:
        """`is_unseen` says that a setter may be called without an event from now on."""
        self.is_touched, self._changed = True, None
        self.may_change_unseen |= is_unseen

    def begin_backward(self) -> None:
        self._ambient.append(settings.read_all())
        self._changed = None

    def of(self, op: ops.Op, arguments: Sequence[Any]) -> settings.Values:
        if self._changed is None or self.may_change_unseen:
            self._now = settings.read_all()
            self._changed = settings.differing(self._now, *self._ambient)
        if not self._changed:
            return ()
        is_on_gpu = any(x.is_cuda for x in ops.tensors_in(arguments))
        felt = [setting for setting in self._changed if _can_tell(op, setting.reach, is_on_gpu)]
        return settings.values_of(felt, self._now)
