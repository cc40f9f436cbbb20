"""Compiles the modules that a function calls, while that function runs in Python.

Each is a compiled function of its own, so one that cannot be replayed passes this on to the modules
inside it. Equal ones share their programs.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kiln import _native
from kiln._base.journal import Journal
from kiln._private import autograd, eager

# A module's function keeps it alive, so that is dropped if new ones come while it is not used.
_MOST_IDLE_RUNS = 8


class _Thread(threading.local):
    parts: "Parts | None" = None


_thread = _Thread()


def _in_charge(parts: "Parts | None") -> list[tuple[Callable[[], None], Callable[[], None]]]:
    put = functools.partial(functools.partial, setattr, _thread, "parts")
    return [(put(parts), put(_thread.parts))]


class _Detour:
    """Takes the place of a None on nn.Module, and gives None except within Parts.run."""

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if is_dynamo_compiling() or module is None or (parts := _thread.parts) is None:
            return None
        # Checkpointing repeats a call outside Parts.run, and that must save the same tensors.
        if eager.mode_count() or autograd.saved_tensor_hooks() is not None:
            return None
        return parts.function_of(module)


eager.hide_from_dynamo(_Detour.__get__.__code__)


class Parts:
    """`compile_` is given a module, this, and whether the module's call is known not to replay.

    It gives None if it has nothing to add to the module.
    """

    def __init__(
        self, journal: Journal, compile_: Callable[[torch.nn.Module, "Parts", bool], Any]
    ) -> None:
        self.journal, self._compile = journal, compile_
        self._runs = 0
        # By id. A module that is made anew for each call is not worth recording.
        self._seen: weakref.WeakValueDictionary[int, torch.nn.Module] = (
            weakref.WeakValueDictionary()
        )
        self._unreplayable = self._seen.copy()
        self._functions: dict[int, Callable[..., Any]] = {}
        self._last_runs: dict[int, int] = {}

    def expect(self, modules: Iterable[torch.nn.Module]) -> None:
        """They outlast the call, and so do the modules inside them."""
        for module in modules:
            if id(module) not in self._seen:
                self._seen.update((id(x), x) for x in torch.nn.Module.modules(module))

    def pass_over(self, ids: Iterable[int]) -> None:
        """These modules cannot be replayed, so only those inside them are worth recording."""
        self._unreplayable.update((key, self._seen[key]) for key in ids if key in self._seen)

    def run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, is_part: bool = False
    ) -> Any:
        if vars(torch.nn.Module)[eager.MODULE_CALL_OVERRIDE] is None:
            # It stays, since each change to this class slows down all of its subclasses.
            setattr(torch.nn.Module, eager.MODULE_CALL_OVERRIDE, _Detour())
        self._runs += not is_part
        return _native.call_within(_in_charge(self), function, args, kwargs)

    def function_of(self, module: torch.nn.Module) -> Callable[..., Any] | None:
        key = id(module)
        if key not in self._functions:
            if key not in self._seen:
                self._seen[key] = module
                return None
            if (compiled := self._compile(module, self, key in self._unreplayable)) is None:
                return None
            self._drop_idle()
            self._functions[key] = functools.partial(_call_alone, compiled)
        self._last_runs[key] = self._runs
        return self._functions.get(key)

    def _drop_idle(self) -> None:
        for key, run in list(self._last_runs.items()):
            if self._runs - run > _MOST_IDLE_RUNS:
                self._functions.pop(key, None)
                self._last_runs.pop(key, None)


def _call_alone(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Whatever it runs eagerly is not compiled piece by piece."""
    return _native.call_within(_in_charge(None), function, args, kwargs)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    own = vars(module)
    return "forward" not in own and bool(own["_forward_pre_hooks"] or own["_forward_hooks"])


def within_hooks(
    call: Callable[..., Any], module: torch.nn.Module, forward: Callable[..., Any], parts: Parts
) -> Callable[..., Any]:
    """Gives what runs a module's hooks in Python, as FSDP2's need, and `forward` between them.

    The hooks must be given the module itself, so it has that forward only until the call begins.
    """
    own = vars(module)
    take_away = functools.partial(own.pop, "forward", None)

    def forward_once(*args: Any, **kwargs: Any) -> Any:
        take_away()
        return _call_alone(forward, *args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        lend: Any = (functools.partial(own.setdefault, "forward", forward_once), take_away)
        changes = [*_in_charge(parts), *[lend] * has_forward_hooks(module)]
        return _native.call_within(changes, call, args, kwargs)

    return run
