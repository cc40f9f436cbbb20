"""The settings of PyTorch that a recording holds for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kiln._private import eager

# A function, and what it must return.
Setting = tuple[Callable[[], Any], Any]
_DEVICE_TYPES = ("cpu", "cuda")


def _now(getters: Any) -> list[Setting]:
    return [(getter, getter()) for getter in getters]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_interposed() -> bool:
    """Whether something else must see each op, so that only running them all will do."""
    return (
        any(is_on() for is_on in eager.INTERPOSERS)
        or eager.dual_level() >= 0
        or None in eager.function_modes()
    )


def kind_of_call() -> tuple[bool, ...]:
    is_training = torch.is_grad_enabled()
    has_hooks = is_training and eager.saved_tensor_hooks() is not None
    return is_training, eager.is_any_autocast_enabled(), has_hooks


class Settings:
    """As they are when this is made."""

    def __init__(self) -> None:
        modes = eager.function_modes if eager.function_mode_count() else eager.function_mode_count
        getters = [*eager.INTERPOSERS, eager.dual_level, torch.is_inference_mode_enabled, modes]
        if torch.is_grad_enabled():
            getters.append(eager.saved_tensor_hooks)
        self._always = [(eager.unchanged_since_now(), True), *_now(getters)]
        self._kernel_choices = _now(eager.KERNEL_CHOICES)
        has_gpus = torch.cuda.is_initialized() and torch.cuda.device_count() > 1
        self._always += _now([torch.cuda.current_device] if has_gpus else [])
        self._devices = eager.function_modes()
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in _DEVICE_TYPES
        ]

    def needed(self, is_all_pointwise: bool, can_be_captured: bool) -> list[Setting]:
        return [
            *self._always,
            *([] if is_all_pointwise else self._kernel_choices),
            *([] if can_be_captured else [(is_capturing, False)]),
        ]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Those that a backward pass does not share with its forward."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            for device in filter(None, self._devices):
                stack.enter_context(device)
            for kind, dtype, is_enabled in self._autocasts:
                if is_enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, is_enabled))
            yield
