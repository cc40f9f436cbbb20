"""kiln.compile."""

import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from kiln import _module, _native, _options, _stats
from kiln._capture.function import CompiledFunction
from kiln._programs import ProgramCompiler

_Callable = TypeVar("_Callable", bound=Callable[..., Any])
# Dynamo's own limit of eight is too few for generation: prefill and decoding, each with a batch of
# one or more, with or without a mask, and within or past a sliding window.
_MOST_TRACES = 64


class Recipe:
    """The arguments of `compile`."""

    def __init__(
        self,
        fullgraph: bool,
        dynamic: bool | None,
        mode: str,
        options: Mapping[str, Any],
        native: _native.Compiler | None = None,
    ) -> None:
        if dynamic not in (None, True, False):
            raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
        self.fullgraph, self.dynamic = fullgraph, dynamic
        self.options = _options.parse(mode, options)
        self.native = native

    def through_dynamo(
        self, function: Callable[..., Any], _args: Sequence[Any] = ()
    ) -> Callable[..., Any]:
        from kiln._backend import Backend
        from kiln._private import tracing

        return tracing.compile_with_patience(
            function,
            _MOST_TRACES,
            backend=Backend(self.native or _stats.compiler),
            fullgraph=self.fullgraph,
            dynamic=self.dynamic,
            options=vars(self.options),
        )

    def apply(self, function: Callable[..., Any]) -> Any:
        if isinstance(function, torch.nn.Module):
            return _module.compile_module(function, self.apply)
        if not callable(function):
            raise TypeError(
                f"kiln.compile takes a function or a module, not {type(function).__name__}"
            )
        return self.through_dynamo(function) if self.dynamic else _Function(function, self)


class _Function(CompiledFunction):
    def __init__(self, function: Callable[..., Any], recipe: Recipe) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(
            function,
            ProgramCompiler(recipe.options, recipe.native or _stats.compiler),
            None if recipe.fullgraph else functools.partial(recipe.through_dynamo, function),
            is_static=recipe.fullgraph or recipe.dynamic is False,
        )
        self._recipe = recipe

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> Any:
        """Pickle finds a decorated function by its name, which now stands for this."""
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (self._recipe.apply, (self.__wrapped__,))


@overload
def compile(function: _Callable, /, **options: Any) -> _Callable: ...
@overload
def compile(**options: Any) -> Callable[[_Callable], _Callable]: ...
def compile(
    function: Callable[..., Any] | None = None,
    /,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
    **more_options: Any,
) -> Any:
    """Compiles a function or a module. It is a decorator too, with or without arguments.

    The first call runs eagerly and is recorded, and so is the first backward pass. Later calls
    replay that for as long as their arguments and all that the function could read are alike. What
    cannot be replayed goes to `torch.compile(backend="kiln")`.

    fullgraph: raise a KilnError instead of handing a call over.
    dynamic: None hands over once sizes keep changing, True at once, and False keeps recording.
    mode, options: as for the back end. An option may also be given as a keyword.
    disable: return the function as it is.
    """
    recipe = Recipe(fullgraph, dynamic, mode or "default", {**(options or {}), **more_options})
    apply = (lambda given: given) if disable else recipe.apply
    return apply if function is None else apply(function)
