"""The back end of torch.compile."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from kiln import _native
from kiln._backend.graphs import GraphCompiler
from kiln._base import places, stats
from kiln._base.journal import Journal
from kiln._base.options import parse_options
from kiln._private import dynamo
from kiln._programs.compiler import ProgramCompiler


class Backend:
    def __init__(
        self,
        native: _native.Compiler = stats.compiler,
        journal: Journal | None = None,
    ) -> None:
        self.__name__ = "kiln"
        self._native = native
        self._journal = journal

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Callable[..., Any]:
        journal = self._journal or Journal()
        if failure := dynamo.failed_guard():
            reason, line, code = failure
            place = line if line and places.is_the_users(line) else places.line_of_code(code)
            journal.note("Dynamo traces a function again", reason, place)
        if cause := dynamo.graph_break(module):
            journal.note("Dynamo breaks a graph", *cause)
        compiler = ProgramCompiler(
            parse_options(mode, options or {}),
            self._native,
            journal,
            may_run_eagerly=not dynamo.wants_full_graph(),
        )
        return GraphCompiler(compiler).compile(module)


backend = Backend()
