"""The function that a backward pass under create_graph=True is compiled as.

A recording follows the calls that this file's code makes, and does not read the code itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._autograd.boundary import Boundary
from kiln._guards import rules
from kiln._private import autograd, settings
from kiln._recording import result_paths


class Derivative(rules.Wrapper):
    """It makes a call again, and gives the gradients of some inputs, and the call's own results.

    `paths` lead to those results. `given` picks those with tangents, and `wanted` picks inputs.
    """

    __slots__ = ("__wrapped__", "_autocasts", "_given", "_paths", "_wanted")

    def __init__(
        self,
        function: Callable[..., Any],
        paths: Sequence[result_paths.Path | None],
        given: Sequence[int],
        wanted: Sequence[int],
    ) -> None:
        self.__wrapped__, self._paths, self._wanted = function, paths, wanted
        self._given, self._autocasts = given, settings.autocasts()

    def __call__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: tuple[torch.Tensor, ...],
        tangents: tuple[torch.Tensor, ...],
    ) -> tuple[tuple[torch.Tensor | None, ...], list[Any]]:
        first_node = autograd.next_sequence_number()
        result = self.__wrapped__(*args, **kwargs)
        results = [None if own is None else result_paths.follow(result, own) for own in self._paths]
        roots: Any = tuple([results[k] for k in self._given])
        boundary = Boundary(roots, inputs, self._wanted, first_node)
        changes = [*boundary.changes(), *settings.changes_to(self._autocasts)]
        how = {"keep_graph": True, "create_graph": True, "allow_unreachable": True}
        given = {"inputs": boundary.ends, "accumulate_grad": False, **how}
        arrived = _native.call_within(changes, autograd.run_engine, (roots, tangents), given)
        return boundary.gradients(arrived), results
