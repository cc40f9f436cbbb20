"""Functions that call a module. A recording reads this code like the user's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def _with_code_of_its_own(function: Any) -> Any:
    """Dynamo keeps its programs with the code, and only a few for each."""
    function.__code__ = function.__code__.replace()
    return function


def forward_of(module: torch.nn.Module) -> Callable[..., Any]:
    """Calls whatever the module's forward is at the time."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    return functools.update_wrapper(_with_code_of_its_own(call), module.forward, updated=())


def call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """With its hooks. Modules of one class share the code, and so Dynamo's programs."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    kind: Any = type(module)
    call.__code__ = _code_for(kind, call.__code__)
    return call


@functools.lru_cache(maxsize=1024)
def _code_for(cls: Any, code: Any) -> Any:
    return code.replace(co_name=cls.__name__)
