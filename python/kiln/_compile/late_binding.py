"""Functions that call a module. A recording reads this code like the user's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def forward_of(module: torch.nn.Module) -> Callable[..., Any]:
    """Calls whatever the module's forward is at the time."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    return functools.update_wrapper(call, module.forward, updated=())


def call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """With its hooks."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    return call
