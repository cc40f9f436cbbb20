"""A compiled module: an object of a subclass of the original's class, with the same `__dict__`."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch


def _late_bound(module: torch.nn.Module) -> Callable[..., Any]:
    """Calls whatever the module's forward is at the time."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    # Dynamo keeps its programs with the code, and only a few for each.
    call.__code__ = call.__code__.replace()
    return functools.update_wrapper(call, module.forward, updated=())


class _Link:
    """What a compiled module has of its own, which can go neither in its dict nor in its layout."""

    def __init__(self, original: Any, compile_: Callable[[Any], Any]) -> None:
        self.original, self.compile = original, compile_
        # DDP's own forward talks to the reducer on each call, and only then runs the model.
        self.is_parallel = isinstance(original, torch.nn.parallel.DistributedDataParallel)
        self.compiled = compile_(original.module if self.is_parallel else _late_bound(original))

    def serves(self, module: torch.nn.Module) -> bool:
        """A replica has the class, and a dict of its own."""
        return self.original is not None and module.__dict__ is self.original.__dict__

    def release(self, module: torch.nn.Module) -> None:
        """A class is freed only by the collector, and the model should not wait for that."""
        if self.serves(module):
            self.original = self.compiled = None

    def change_class(self, module: torch.nn.Module, base: type) -> None:
        """As lazy modules and parametrizations do."""
        self.original.__class__ = base
        vars(object)["__class__"].__set__(module, self.subclass_of(base))

    def subclass_of(self, base: Any) -> Any:
        def duplicate(module: Any, memo: dict[int, Any]) -> Any:
            return self.compile(copy.deepcopy(self.original, memo))

        members: dict[str, Any] = {
            "__module__": base.__module__,
            "__qualname__": base.__qualname__,
            "__doc__": base.__doc__,
            "__class__": property(lambda module: base, self.change_class),
            "__del__": lambda module: self.release(module),
            "__reduce_ex__": lambda module, protocol: (self.compile, (self.original,)),
            "__deepcopy__": duplicate,
            "_kiln_link": self,
        }
        if hasattr(base, "get_compiled_call"):
            # On a GPU, transformers' `generate` would wrap the compiled call in Inductor.
            members["get_compiled_call"] = lambda module, *args, **kwargs: module.__call__
        if self.is_parallel:
            members["module"] = property(lambda module: self.compiled)
        else:
            members["forward"] = _Forward(self, inspect.getattr_static(base, "forward"))
        return type(base)(base.__name__, (base,), members)


class _Forward:
    """Unlike a method, this comes before the attributes that are shared with the original."""

    def __init__(self, link: _Link, eager: Any) -> None:
        self._link, self._eager = link, eager

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is not None and self._link.serves(module):
            return self._link.compiled
        return self._eager.__get__(module, owner)

    def __set__(self, module: Any, value: Any) -> None:
        self._link.compiled = value


def link_of(module: Any) -> _Link | None:
    link: _Link | None = getattr(type(module), "_kiln_link", None)
    return link if link and link.serves(module) else None


def compile_module(module: torch.nn.Module, compile_: Callable[[Any], Any]) -> torch.nn.Module:
    """`compile_` takes functions and modules alike."""
    earlier = link_of(module)
    link = _Link(earlier.original if earlier else module, compile_)
    compiled: torch.nn.Module = object.__new__(link.subclass_of(type(link.original)))
    object.__setattr__(compiled, "__dict__", vars(module))
    return compiled
