"""kiln.compile."""

import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

import torch

from kiln import _native
from kiln._base import stats
from kiln._base.journal import Journal
from kiln._base.options import parse_options
from kiln._compile.module import compile_module, link_of
from kiln._dispatch.function import CompiledFunction
from kiln._programs.compiler import ProgramCompiler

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
        self.options = parse_options(mode, options)
        self.native = native

    def through_dynamo(
        self, function: Callable[..., Any], journal: Journal, _args: Sequence[Any] = ()
    ) -> Callable[..., Any]:
        from kiln._backend import Backend
        from kiln._private import tracing

        return tracing.compile_with_patience(
            function,
            _MOST_TRACES,
            backend=Backend(self.native or stats.compiler, journal=journal),
            fullgraph=self.fullgraph,
            dynamic=self.dynamic,
            options=vars(self.options),
        )

    def apply(self, function: Callable[..., Any]) -> Any:
        if isinstance(function, torch.nn.Module):
            return compile_module(function, self.apply)
        if not callable(function):
            raise TypeError(
                f"kiln.compile takes a function or a module, not {type(function).__name__}"
            )
        parts = Parts(function, self, Journal())
        if not self.dynamic:
            return _Function(parts)
        compiled = self.through_dynamo(function, parts.journal)
        # The id tells it from a decorator that has copied its attributes.
        vars(compiled)["_kiln_parts"] = id(compiled), parts
        return compiled


class Parts(NamedTuple):
    """Of a function or module that kiln.compile has made."""

    original: Callable[..., Any]
    recipe: Recipe
    journal: Journal


def parts_of(compiled: Any) -> Parts | None:
    if link := link_of(compiled):
        inner = parts_of(link.compiled)
        return inner and inner._replace(original=link.original)
    if isinstance(compiled, types.MethodType):
        owner, method = parts_of(compiled.__self__), compiled.__func__
        if owner:
            return owner._replace(original=types.MethodType(method, owner.original))
        inner = parts_of(method)
        return inner and inner._replace(
            original=types.MethodType(inner.original, compiled.__self__)
        )
    number, parts = getattr(compiled, "__dict__", {}).get("_kiln_parts", (0, None))
    return parts if number == id(compiled) else None


class _Function(CompiledFunction):
    def __init__(self, parts: Parts) -> None:
        function, recipe, journal = parts
        functools.update_wrapper(self, function, updated=())
        super().__init__(
            function,
            ProgramCompiler(recipe.options, recipe.native or stats.compiler, journal),
            None
            if recipe.fullgraph
            else functools.partial(recipe.through_dynamo, function, journal),
            is_static=recipe.fullgraph or recipe.dynamic is False,
        )
        self._recipe, self._kiln_parts = recipe, (id(self), parts)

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


def recipe_of(
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    **more_options: Any,
) -> Recipe:
    return Recipe(fullgraph, dynamic, mode or "default", {**(options or {}), **more_options})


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
    recipe = recipe_of(fullgraph, dynamic, mode, options, **more_options)
    apply = (lambda given: given) if disable else recipe.apply
    return apply if function is None else apply(function)
