"""A graph of Dynamo's, whose guards hold each of its distinct tensors to one geometry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln import _native
from kiln._base.errors import CannotBuild, Complaint
from kiln._dispatch.function import CompiledFunction
from kiln._dispatch.remedies import BaseRemedies
from kiln._dispatch.variant import MISSED, Variant
from kiln._guards import rules
from kiln._private import autograd
from kiln._programs.compiler import ProgramCompiler
from kiln._recording.recording import Subject
from kiln._replay.plan import Planner

_Trace = Callable[[Sequence[Any]], Callable[..., Any]]


class _ToAotAutograd(BaseRemedies):
    def __init__(self, compiler: ProgramCompiler, trace: _Trace) -> None:
        super().__init__(compiler.journal)
        self._trace, self._may_run_eagerly = trace, compiler.may_run_eagerly
        self._traced: list[Callable[..., Any]] = []

    def choose(self, complaint: Complaint, args: Sequence[Any]) -> Callable[..., Any]:
        self._journal.note_once("a graph goes to AOTAutograd", *complaint[:2])
        self._traced = self._traced or [self._trace(args)]
        return self._traced[0]

    def chosen(self) -> Callable[..., Any]:
        return self._traced[0]

    def takes(self, error: CannotBuild) -> bool:
        return self._may_run_eagerly and super().takes(error)


class RecordedGraph(CompiledFunction):
    """`trace` takes a call's arguments, and makes what serves the calls that cannot be replayed."""

    def __init__(
        self, function: Callable[..., Any], compiler: ProgramCompiler, trace: _Trace
    ) -> None:
        subject = Subject(function, rules.new_types(), None)
        remedies = _ToAotAutograd(compiler, trace)
        super().__init__(subject, Planner(compiler), remedies, is_static=True)
        self._latest: Variant | None = None

    def run(self, *args: torch.Tensor) -> Any:
        variant = self._latest
        compiled = variant.passes.compiled if variant else None
        is_plain = compiled and autograd.saved_tensor_hooks() is None
        if variant and compiled and is_plain and variant.guards.changed_answer() is None:
            picked = [args[k] for k in variant.interface.picks]
            if (result := variant.run(compiled, picked, None, args, {})) is not MISSED:
                return result
        result = self(*args)
        arguments = _native.Arguments(self._types, args, {})
        variants = self._variants_for(arguments)
        self._latest = variants[0] if variants and len(set(map(id, args))) == len(args) else None
        return result
