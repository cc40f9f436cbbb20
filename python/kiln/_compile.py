"""kiln.compile."""

import copy
import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from kiln import _native, _options, _stats
from kiln._capture.function import CompiledFunction
from kiln._programs import ProgramCompiler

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
        self.options = _options.parse(mode, options)
        self.native = native

    def through_dynamo(
        self, function: Callable[..., Any], _args: Sequence[Any] = ()
    ) -> Callable[..., Any]:
        from kiln._backend import Backend

        return torch.compile(
            function,
            backend=Backend(self.native or _stats.compiler),
            fullgraph=self.fullgraph,
            dynamic=self.dynamic,
            options=vars(self.options),
        )

    def apply(self, function: Callable[..., Any]) -> Any:
        if isinstance(function, torch.nn.Module):
            return _compile_module(function, self)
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


def _late_bound(module: torch.nn.Module) -> Callable[..., Any]:
    """Calls whatever the module's forward is at the time."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    # Dynamo keeps its programs with the code, and only a few for each.
    call.__code__ = call.__code__.replace()
    return functools.update_wrapper(call, module.forward, updated=())


class _Forward:
    """Unlike a method, this comes before the attributes that are shared with the original."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        try:
            return object.__getattribute__(instance, "_kiln_compiled")
        except AttributeError:  # a replica, which is made without any constructor
            return self._original.__get__(instance)

    def __set__(self, instance: Any, value: Any) -> None:
        object.__setattr__(instance, "_kiln_compiled", value)


def _compile_module(module: torch.nn.Module, recipe: Recipe) -> torch.nn.Module:
    module = getattr(module, "_kiln_original", module)
    base = type(module)
    members: dict[str, Any] = {
        "__slots__": ("_kiln_compiled", "_kiln_original"),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": lambda self, protocol: (recipe.apply, (self._kiln_original,)),
        "__deepcopy__": lambda self, memo: recipe.apply(copy.deepcopy(self._kiln_original, memo)),
    }
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        # Its own forward talks to the reducer on each call, and only then runs the model.
        members["module"] = property(lambda self: self._kiln_compiled)
        inner = _compile_module(module.module, recipe)
    else:
        members["forward"] = _Forward(getattr(base, "forward", module.forward))
        inner = recipe.apply(_late_bound(module))
    compiled: torch.nn.Module = object.__new__(type(base)(base.__name__, (base,), members))  # type: ignore[misc]
    object.__setattr__(compiled, "__dict__", vars(module))
    object.__setattr__(compiled, "_kiln_compiled", inner)
    object.__setattr__(compiled, "_kiln_original", module)
    return compiled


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
