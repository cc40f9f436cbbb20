"""A graph of Dynamo's, whose guards cover the Python state, so that Kiln does not watch it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._dispatch.function import CompiledFunction
from kiln._dispatch.remedies import Remedies
from kiln._dispatch.variant import MISSED, Variant
from kiln._guards import rules
from kiln._guards.variation import KnownVariation
from kiln._private import autograd, eager
from kiln._programs import host
from kiln._recording.recording import Subject
from kiln._replay.plan import Planner


class RecordedGraph(CompiledFunction):
    """`symbols` are as for KnownVariation, or None if nothing in the graph varies."""

    def __init__(
        self,
        function: Callable[..., Any],
        planner: Planner,
        remedies: Remedies,
        symbols: Sequence[Sequence[str]] | None,
    ) -> None:
        types = rules.new_types()
        variation = None if symbols is None else KnownVariation(types, symbols)
        subject = Subject(function, types, variation, is_guarded_by_caller=True)
        super().__init__(subject, planner, remedies, is_static=symbols is None)
        self._latest: Variant | None = None

    def run_as_guarded(self, *args: torch.Tensor) -> Any:
        """For a caller that holds each of its distinct tensors to one geometry."""
        variant = self._latest
        compiled = variant.passes.compiled if variant else None
        is_plain = compiled and autograd.saved_tensor_hooks() is None and not eager.mode_count()
        if variant and compiled and is_plain and variant.guards.changed_answer() is None:
            picked = [args[k] for k in variant.interface.picks]
            if (result := variant.run(compiled, picked, None, args, {})) is not MISSED:
                return result
        result = self(*args)
        arguments = _native.Arguments(self._types, args, {})
        variants = self._variants_for(arguments)
        is_simple = all(type(x) in host.TENSOR_TYPES for x in args)
        # A repeated tensor, or one with attributes, would shift the picks.
        is_simple = is_simple and list(map(id, arguments.objects[: len(args)])) == list(
            map(id, args)
        )
        self._latest = variants[0] if variants and is_simple else None
        return result
