"""kiln.compile."""

import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

import torch

from kiln import _native
from kiln._base import stats
from kiln._base.journal import Journal
from kiln._base.options import parse_options
from kiln._compile import late_binding
from kiln._compile.methods import Method
from kiln._compile.module import compile_module, link_of
from kiln._dispatch.function import CompiledFunction
from kiln._dispatch.parts import Parts, has_forward_hooks, within_hooks
from kiln._dispatch.remedies import Lenient, Strict
from kiln._guards import rules
from kiln._guards.variation import Variation
from kiln._programs.compiler import ProgramCompiler
from kiln._recording.recording import Subject
from kiln._replay.plan import Planner
from kiln._symbolic import flex_attention

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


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

    def apply(self, function: Callable[..., Any]) -> Any:
        if isinstance(function, torch.nn.Module):
            return compile_module(function, self.apply, _parts_of)
        if not callable(function):
            raise TypeError(
                f"kiln.compile takes a function or a module, not {type(function).__name__}"
            )
        planner = Planner(ProgramCompiler(self.options, self.native or stats.compiler))
        parts = Parts(planner.journal, functools.partial(self._compile_part, planner))
        making = Making(function, self, planner.journal, parts)
        return _Function(making, planner)

    def _compile_part(
        self, planner: Planner, module: torch.nn.Module, parts: Parts, is_unreplayable: bool
    ) -> Any:
        def compiled(function: Callable[..., Any], in_python: Callable[..., Any]) -> Any:
            remedies = Lenient(in_python, parts, is_part=True)
            return CompiledFunction(
                self.subject(function), planner, remedies, self.dynamic is False
            )

        if link_of(module) or (is_unreplayable and not has_forward_hooks(module)):
            return None
        in_python = call = late_binding.call_of(module)
        if has_forward_hooks(module):
            forward = late_binding.forward_of(module)
            in_python = within_hooks(call, module, compiled(forward, forward), parts)
        return in_python if is_unreplayable else compiled(call, in_python)

    def subject(self, function: Callable[..., Any]) -> Subject:
        types_ = rules.new_types()
        function = flex_attention.source_of(function) or function
        return Subject(function, types_, Variation(types_, self.dynamic))


class Making(NamedTuple):
    """Of a function or module that kiln.compile has made."""

    original: Callable[..., Any]
    recipe: Recipe
    journal: Journal
    parts: Parts


def _parts_of(compiled: Any) -> Parts | None:
    making = making_of(compiled)
    return making and making.parts


def making_of(compiled: Any) -> Making | None:
    if link := link_of(compiled):
        inner = making_of(link.compiled)
        return inner and inner._replace(original=link.original)
    if isinstance(compiled, types.MethodType):
        owner, method = making_of(compiled.__self__), compiled.__func__
        if owner:
            plain = method.__wrapped__ if isinstance(method, Method) else method
            return owner._replace(original=types.MethodType(plain, owner.original))
        inner = making_of(method)
        return inner and inner._replace(
            original=types.MethodType(inner.original, compiled.__self__)
        )
    return compiled._making if isinstance(compiled, _Function) else None


class _Function(CompiledFunction):
    __slots__ = ("__dict__", "__weakref__", "_making")

    def __init__(self, making: Making, planner: Planner) -> None:
        function, recipe, journal, parts = self._making = making
        remedies = Strict(journal) if recipe.fullgraph else Lenient(function, parts)
        super().__init__(recipe.subject(function), planner, remedies, recipe.dynamic is False)
        for name in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(function, name):
                setattr(self, name, getattr(function, name))

    @property
    def __func__(self) -> Callable[..., Any]:
        """Of a compiled bound method. A schedule takes an optimizer's `step` apart so."""
        method: Any = self.__wrapped__
        unbound = method.__func__

        @functools.wraps(unbound)
        def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (self if owner is method.__self__ else unbound.__get__(owner))(*args, **kwargs)

        return call

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> Any:
        """Pickle finds a decorated function by its name, which now stands for this."""
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (self._making.recipe.apply, (self.__wrapped__,))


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
    cannot be replayed runs in Python, and the modules that it calls are compiled. A size or a
    number that changes is recorded once more, as a symbol.

    fullgraph: raise a KilnError where a call cannot be replayed.
    dynamic: None makes a size symbolic once it has changed, True at once, and False never.
    mode, options: as for the back end. An option may also be given as a keyword.
    disable: return the function as it is.
    """
    recipe = recipe_of(fullgraph, dynamic, mode, options, **more_options)
    apply = (lambda given: given) if disable else recipe.apply
    return apply if function is None else apply(function)
