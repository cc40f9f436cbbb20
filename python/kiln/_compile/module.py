"""A compiled module: an object of a subclass of the original's class, with the same `__dict__`."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kiln._compile import late_binding, methods
from kiln._dispatch.parts import Parts
from kiln._guards import rules


class _Unannounced:
    """Keeps an `__init_subclass__` from registering Kiln's subclass, or wrapping its forward."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _Link:
    """What a compiled module has of its own, which can go neither in its dict nor in its layout."""

    def __init__(self, original: Any, compile_: Callable[[Any], Any], parts_of: Any) -> None:
        self.original, self.compile = original, compile_
        # DDP's own forward talks to the reducer on each call, and only then runs the model.
        self.is_parallel = isinstance(original, torch.nn.parallel.DistributedDataParallel)
        inner = original.module if self.is_parallel else late_binding.forward_of(original)
        self.compiled = compile_(inner)
        self.parts: Parts | None = parts_of(self.compiled)

    def serves(self, module: torch.nn.Module) -> bool:
        """A replica has the class, and a dict of its own."""
        return self.original is not None and module.__dict__ is self.original.__dict__

    def release(self, module: torch.nn.Module) -> None:
        """A class is freed only by the collector, and the model should not wait for that."""
        if self.serves(module):
            self.original = self.compiled = self.parts = None

    def change_class(self, module: torch.nn.Module, base: type) -> None:
        """As lazy modules and parametrizations do."""
        self.original.__class__ = base
        vars(object)["__class__"].__set__(module, self.subclass_of(base))

    def with_parts(self, module: torch.nn.Module, value: Any) -> Any:
        if self.parts is None or not self.serves(module):
            return value
        wrapped = methods.with_parts(value, self.parts)
        if wrapped is not value:
            self.parts.expect([self.original])
        return wrapped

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
        if self.is_parallel:
            members["module"] = _Inner(self)
            return type(base)(base.__name__, (_Unannounced, base), members)
        members |= {name: _Inherited(self, base, name) for name in methods.names_of(base)}
        if base.__getattr__ is not torch.nn.Module.__getattr__:
            members["__getattr__"] = _Forwarded(self, base, "__getattr__")
        if hasattr(base, "get_compiled_call"):
            # On a GPU, transformers' `generate` would wrap the compiled call in Inductor.
            members["get_compiled_call"] = lambda module, *args, **kwargs: module.__call__
        members["forward"] = _Forward(self, inspect.getattr_static(base, "forward"))
        return type(base)(base.__name__, (_Unannounced, base), members)


class _Inner(rules.Wrapper):
    """Gives what the link has compiled."""

    __slots__ = ("_link",)

    def __init__(self, link: _Link) -> None:
        self._link = link

    @property
    def __wrapped__(self) -> Any:
        return self._link.compiled

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self._link.compiled


class _Forward(_Inner):
    """Unlike a method, this comes before the attributes that are shared with the original."""

    __slots__ = ("_eager",)

    def __init__(self, link: _Link, eager: Any) -> None:
        super().__init__(link)
        self._eager = eager

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is not None and self._link.serves(module):
            return self._link.compiled
        return self._eager.__get__(module, owner)

    def __set__(self, module: Any, value: Any) -> None:
        self._link.compiled = value


class _Inherited(rules.Wrapper):
    """Gives the method that the original's class has at the time."""

    __slots__ = ("__wrapped__", "_link", "_name")

    def __init__(self, link: _Link, base: type, name: str) -> None:
        self._link, self.__wrapped__, self._name = link, base, name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        found = next(vars(x)[self._name] for x in self.__wrapped__.__mro__ if self._name in vars(x))
        value = found.__get__(module, owner) if hasattr(found, "__get__") else found
        return value if module is None else self._link.with_parts(module, value)


class _Forwarded(_Inherited):
    """For a `__getattr__` that finds the methods of a model inside, as peft's does."""

    __slots__ = ()

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        look_up = self.__wrapped__.__getattr__
        if module is None or methods.is_passing_through():
            return look_up.__get__(module, owner)
        return lambda name: self._link.with_parts(module, look_up(module, name))


def link_of(module: Any) -> _Link | None:
    link: _Link | None = getattr(type(module), "_kiln_link", None)
    return link if link and link.serves(module) else None


def compile_module(
    module: torch.nn.Module, compile_: Callable[[Any], Any], parts_of: Callable[[Any], Parts | None]
) -> torch.nn.Module:
    """`compile_` takes functions and modules alike, and `parts_of` what it has made."""
    earlier = link_of(module)
    link = _Link(earlier.original if earlier else module, compile_, parts_of)
    compiled: torch.nn.Module = object.__new__(link.subclass_of(type(link.original)))
    object.__setattr__(compiled, "__dict__", vars(module))
    return compiled
