"""Takes the place of things that a recording could not follow, with Python that does the same.

They call the user's code, so a recording follows the calls that are made from here.
"""

import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint

from kiln._base.errors import Abandoned
from kiln._private import natives

_REENTRANT = checkpoint.CheckpointFunction
PARTIAL_PASS = (
    "When use_reentrant=True, torch.utils.checkpoint is incompatible with .grad() or passing an "
    "`inputs` parameter to .backward()."
)


class Checkpointing:
    """For the reentrant kind, whose graph does not show which parameters get gradients.

    The other kind gives the same values, if it is made to run all of the function again.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self.is_used = False

    def apply(self, function: Callable[..., Any], preserves_draws: bool, /, *args: Any) -> Any:
        has_history = any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
        if not (has_history and torch.is_grad_enabled() and self._thread == threading.get_ident()):
            return _REENTRANT.apply(function, preserves_draws, *args)
        self.is_used = True
        with checkpoint.set_checkpoint_early_stop(False):
            return checkpoint.checkpoint(
                function, *args, use_reentrant=False, preserve_rng_state=preserves_draws
            )


class Uncached:
    """For an lru_cache, which would pin the sizes in a key.

    No other call can have asked for a key that holds one of this call's own tensors, or will.
    """

    def __init__(self, cached: Any, is_own: Callable[[Any], bool]) -> None:
        self._cached, self._is_own = cached, is_own
        self._asked: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cached, name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = [x for x in (*args, *kwargs.values()) if self._is_own(x)]
        if not own:
            return self._cached(*args, **kwargs)
        if {id(x) for x in self._asked}.issuperset(map(id, own)):
            raise Abandoned("it may ask an lru_cache twice for the same key")
        self._asked += own
        return self._cached.__wrapped__(*args, **kwargs)


def is_reentrant_checkpoint(value: Any) -> bool:
    return value is _REENTRANT


def source_of(value: Any) -> Callable[..., Any] | None:
    """The function that a TorchScript helper was made from, which would pin each size it reads.

    TorchScript keeps the values that globals had then, so it may use none but code.
    """
    function = natives.scripted_from(value)
    if type(function) is not types.FunctionType or function.__closure__:
        return None
    used = (function.__globals__.get(name, abs) for name in function.__code__.co_names)
    return function if all(callable(x) or type(x) is types.ModuleType for x in used) else None
