"""The methods of a compiled module, which run in Python and compile the modules that they call."""

import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kiln._dispatch.parts import Parts
from kiln._guards import rules
from kiln._private import eager


def is_passing_through() -> bool:
    """Whether something is tracing or recording the call, and must see all of it."""
    return is_dynamo_compiling() or eager.mode_count() > 0


class Method(rules.Wrapper):
    """A function that runs with `parts` in charge."""

    __slots__ = ("__dict__", "_parts")

    def __init__(self, function: Callable[..., Any], parts: Parts) -> None:
        functools.update_wrapper(self, function)
        self._parts = parts

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_passing_through():
            return self.__wrapped__(*args, **kwargs)
        result = self._parts.run(self.__wrapped__, args, kwargs)
        return self._resumed(result) if inspect.isgenerator(result) else result

    def _resumed(self, generator: Any) -> Generator[Any, Any, Any]:
        resume, sent = generator.send, None
        while True:
            try:
                item = self._parts.run(resume, (sent,), {})
            except StopIteration as stop:
                return stop.value
            try:
                resume, sent = generator.send, (yield item)
            except BaseException as thrown:
                resume, sent = generator.throw, thrown


def with_parts(value: Any, parts: Parts) -> Any:
    """A module's bound method, made to run so; or any other value as it is."""
    if (
        is_passing_through()
        or type(value) is not types.MethodType
        or not isinstance(value.__self__, torch.nn.Module)
    ):
        return value
    if hasattr(torch.nn.Module, value.__name__) or isinstance(value.__func__, rules.Wrapper):
        return value
    return types.MethodType(Method(value.__func__, parts), value.__self__)


def names_of(cls: type) -> list[str]:
    """Of its methods that nn.Module does not have."""
    return [
        name
        for base in cls.__mro__
        for name, value in vars(base).items()
        if isinstance(value, types.FunctionType)
        and not (name.startswith("__") or hasattr(torch.nn.Module, name))
        and inspect.getattr_static(cls, name) is value
    ]
