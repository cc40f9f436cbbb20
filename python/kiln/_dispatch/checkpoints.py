"""Calls that are made inside non-reentrant checkpointing.

Its recomputation must save the very tensors that its first run did, so each call is served the
second time just as it was the first, whatever has been compiled in between.
"""

import functools
from collections.abc import Callable
from typing import Any

from kiln import _native
from kiln._autograd.passes import Compiled
from kiln._dispatch.variant import MISSED, Outcome, Variant
from kiln._private import autograd, eager
from kiln._recording import effects


def _replay(variant: Variant, compiled: Compiled, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _native.Arguments(variant.subject.types, args, kwargs)
    picked = variant.guards.check(arguments)
    result = MISSED if picked is None else variant.run(compiled, picked, arguments, args, kwargs)
    # Checkpointing itself reports that the two runs differ.
    return variant.subject.function(*args, **kwargs) if result is MISSED else result


def _run_under_a_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Some ops are broken up in another way under any mode, as they were while being recorded."""
    return _native.call_within([eager.entering(effects.Repeater(None))], function, args, kwargs)


class Route:
    """How one call was served."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.function = self._original = original

    def reset(self) -> None:
        self.function = self._original

    def take(self, function: Callable[..., Any]) -> None:
        self.function = function

    def take_recorded(self) -> None:
        self.function = functools.partial(_run_under_a_mode, self._original)

    def admits(self, variant: Variant, compiled: Compiled | Outcome) -> bool:
        """Eager's recomputation stops early, so only eager knows which effects it repeats."""
        self.reset()
        if isinstance(compiled, Outcome):
            return True
        if compiled.plan.written or variant.interface.effect:
            return False
        self.function = functools.partial(_replay, variant, compiled)
        return True


def call(compiled: Any, dispatch: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    checkpoint, recomputation = autograd.checkpoint_under_way() or (None, None)
    routes = vars(checkpoint).setdefault("kiln_routes", {}).setdefault(id(compiled), [])
    if recomputation is None:
        routes.append(Route(compiled.__wrapped__))
        return dispatch(args, kwargs, routes[-1])
    pending = vars(recomputation).setdefault("kiln_routes", {})
    route = next(pending.setdefault(id(compiled), iter(routes)), None)
    return (route.function if route else compiled.__wrapped__)(*args, **kwargs)
