"""The settings of PyTorch that a recording holds for."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kiln._guards.state import Question
from kiln._private import autograd, settings


def _now(getters: Iterable[Callable[[], Any]]) -> list[Question]:
    return [(getter, getter()) for getter in getters]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_interposed() -> bool:
    """Whether something else must see each op, so that only running them all will do."""
    return (
        any(is_on() for is_on in settings.INTERPOSERS)
        or settings.dual_level() >= 0
        or None in settings.function_modes()
    )


def has_foreign_hooks() -> bool:
    """Whether what is saved for the backward goes to hooks other than those of checkpointing."""
    return autograd.saved_tensor_hooks() is not None and autograd.checkpoint_under_way() is None


def kind_of_call() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), settings.is_any_autocast_enabled()


class Settings:
    """As they are when this is made."""

    def __init__(self) -> None:
        count = settings.function_mode_count
        getters: list[Any] = [
            *settings.INTERPOSERS,
            settings.dual_level,
            torch.is_inference_mode_enabled,
        ]
        getters.append(settings.function_modes if count() else count)
        if torch.cuda.is_initialized() and torch.cuda.device_count() > 1:
            getters.append(torch.cuda.current_device)
        self._always = [(settings.unchanged_since_now(), True), *_now(getters)]
        self._kernel_choices = _now(settings.KERNEL_CHOICES)
        self.values = settings.read_all()
        self._devices = settings.function_modes()
        self._autocasts = settings.autocasts()
        self._modes = [(own, own.get()) for own in (settings.GRAD_MODE, settings.CACHES_CASTS)]

    def have_changed(self, is_any_set: bool) -> bool:
        """`is_any_set` says that the call has used a setter."""
        now = settings.read_all()
        if not is_any_set and settings.differing(now, self.values) == [settings.ATTENTION_ORDER]:
            self.values, self._kernel_choices = now, _now(settings.KERNEL_CHOICES)
        return now != self.values or any(get() != was for get, was in self._always)

    def needed(
        self, is_all_pointwise: bool, can_be_captured: bool, touches: bool
    ) -> list[Question]:
        """`touches` says that the call itself reads or writes some."""
        return [
            *self._always,
            *([] if is_all_pointwise else self._kernel_choices),
            *([] if can_be_captured else [(is_capturing, False)]),
            *([(settings.read_all, self.values)] if touches else []),
        ]

    def changes_back(self) -> list[settings.Change]:
        """For _native.call_within, with `modes_put_back`."""
        changed = settings.differing(self.values, settings.read_all())
        return settings.changes_to(settings.values_of(changed, self.values))

    def modes_put_back(self) -> list[settings.Change]:
        """These are the settings that a backward pass does not share with its forward."""
        devices = map(settings.default_device, filter(None, self._devices))
        modes = settings.changes_to((*self._modes, *self._autocasts))
        return [*modes, *devices, (tuple, torch.clear_autocast_cache)]

    def differ_only_by_modes(self) -> bool:
        """Says whether all is now as it was, but that grad mode may differ and autocast be off."""
        is_cast_alike = not settings.is_any_autocast_enabled() or (
            settings.autocasts() == self._autocasts
        )
        has_no_device = not (self._devices or settings.function_mode_count())
        return is_cast_alike and has_no_device and settings.read_all() == self.values
