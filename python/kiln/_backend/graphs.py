"""Compiles Dynamo's graphs: each is recorded whole, or in pieces around what cannot be."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from kiln._backend import meanings, obstacles, pieces
from kiln._base import environment, places, stats
from kiln._base.errors import CannotBuild, Complaint
from kiln._dispatch.recorded_graph import RecordedGraph
from kiln._dispatch.remedies import BaseRemedies, warn
from kiln._programs.compiler import ProgramCompiler
from kiln._recording.recording import Recording
from kiln._replay.plan import Planner

# Each refusal costs another eager run, so a graph that keeps refusing is left to eager.
_MOST_CUTS_AFTER_REFUSALS = 8


def _line_of(node: Node) -> str:
    place = places.of_node(node)
    return f"{place.file}:{place.line}" if place.file else "an unknown line"


def _name_of(node: Node) -> str:
    if name := meanings.higher_order_name(node):
        return f"higher_order.{name}"
    return f"python.{getattr(node.target, '__name__', node.target)}"


class GraphCompiler:
    """Pieces that do the same share their programs."""

    def __init__(self, compiler: ProgramCompiler) -> None:
        self.planner = Planner(compiler)

    def compile(self, given: GraphModule, is_guarded: bool = True) -> Callable[..., Any]:
        """Dynamo's guards hold the inputs of its own graph, and not those of a subgraph."""
        compile_subgraph = functools.partial(self.compile, is_guarded=False)
        module = meanings.with_eager_meanings(given, compile_subgraph)
        reasons = {node: obstacles.obstacle_in(node) for node in pieces.calls_of(module)}
        if any(reasons.values()):
            return self.cut(module, {node: why for node, why in reasons.items() if why}, 0)
        return self._compile_piece(pieces.whole(module), 0, is_guarded)

    def cut(
        self, module: GraphModule, reasons: Mapping[Node, str], cuts: int
    ) -> Callable[..., Any]:
        """`reasons` are for the nodes to leave out, and `cuts` counts the refusals so far."""
        for node, reason in reasons.items():
            self.planner.journal.note_once(
                "an op runs outside the programs", reason, _line_of(node)
            )
            if (device := obstacles.foreign_device(node)) not in ("", "meta"):
                environment.warn_once(
                    f"Kiln has no code generator for {device} devices, so their ops run in PyTorch."
                )
        stats.count_fallbacks(map(_name_of, reasons))
        left_out = {*reasons, *filter(obstacles.changes_a_setting, pieces.calls_of(module))}
        compile_piece = functools.partial(self._compile_piece, cuts=cuts, is_guarded=False)
        return pieces.cut(module, left_out, compile_piece)

    def _compile_piece(
        self, piece: pieces.Piece, cuts: int, is_guarded: bool
    ) -> Callable[..., Any]:
        symbols = piece.symbols if piece.has_symbols else None
        remedies = _CutAtRefusal(self, piece.module, cuts)
        graph = RecordedGraph(piece.module.forward, self.planner, remedies, symbols)
        kept, holds_tensors = piece.kept, bool(piece.held_tensors())
        if is_guarded and not (piece.has_symbols or holds_tensors):
            return graph.run_as_guarded

        def run_piece(*operands: Any) -> Any:
            held = [piece.held_tensors()] if holds_tensors else ()
            return graph(*[operands[k] for k in kept], *held)

        return run_piece


class _CutAtRefusal(BaseRemedies):
    """It leaves out the node that a recording refused, or else runs the graph eagerly."""

    def __init__(self, owner: GraphCompiler, module: GraphModule, cuts: int) -> None:
        super().__init__(owner.planner.journal)
        self._owner, self._module, self._cuts = owner, module, cuts
        self._refused: Node | None = None
        self._chosen: Callable[..., Any] | None = None

    def learn_from(self, recording: Recording) -> None:
        self._refused = recording.tape.refused_node

    def choose(self, complaint: Complaint, args: Sequence[Any]) -> Callable[..., Any]:
        if self._chosen:
            return self._chosen
        if self._refused and self._cuts < _MOST_CUTS_AFTER_REFUSALS:
            reasons = {self._refused: complaint.reason}
            self._chosen = self._owner.cut(self._module, reasons, self._cuts + 1)
            return self._chosen
        nodes = [self._refused] if self._refused else pieces.calls_of(self._module)
        line = _line_of(nodes[0]) if nodes else complaint.line
        complaint = complaint._replace(line=line)
        self._journal.note("a graph runs eagerly", *complaint[:2])
        stats.count_not_replayed(str(complaint))
        warn(f"Kiln cannot replay a graph of Dynamo's, since {complaint}. It runs eagerly.", line)
        self._chosen = self._run_eagerly
        return self._chosen

    def chosen(self) -> Callable[..., Any]:
        assert self._chosen is not None
        return self._chosen

    def takes(self, error: CannotBuild) -> bool:
        return self._owner.planner.compiler.may_run_eagerly and super().takes(error)

    def _run_eagerly(self, *args: Any) -> Any:
        stats.count("eager_runs")
        return self._module.forward(*args)
