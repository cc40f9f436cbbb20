"""Imports an ExportedProgram: by recording it if its shapes are static, and else by tracing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from kiln import _native
from kiln._base.errors import KilnError, Refusal
from kiln._export import elements
from kiln._export.fx_importer import GraphImporter
from kiln._guards import rules
from kiln._native import SourceKind
from kiln._private import core, exporting
from kiln._programs.compiler import Importer, ProgramCompiler
from kiln._recording import draws
from kiln._recording.recording import Recording, Subject

_aten = torch.ops.aten


class Source(NamedTuple):
    """What is passed as one argument of the program."""

    kind: SourceKind
    number: int = 0
    name: str = ""
    tensor: torch.Tensor | None = None


@dataclass
class Imported:
    importer: Importer
    constants: list[Any]
    sources: list[Source]
    # An example of each, and its sizes as text.
    inputs: list[tuple[torch.Tensor, list[str]]]
    outputs: list[tuple[torch.Tensor, list[str]]]


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def results_of(program: ExportedProgram) -> list[tuple[Any, Any]]:
    results: Any = program.graph.output_node().args[0]
    return list(zip(program.graph_signature.output_specs, results, strict=True))


def _sources(program: ExportedProgram) -> dict[Node, Source]:
    """For each placeholder that is a tensor."""
    sources, inputs = {}, 0
    nodes = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        if spec.kind == InputKind.USER_INPUT and is_tensor(node):
            sources[node], inputs = Source(SourceKind.INPUT, inputs), inputs + 1
        elif spec.target and is_tensor(node):
            value: Any = program.state_dict.get(spec.target, program.constants.get(spec.target))
            sources[node] = Source(SourceKind.WEIGHT, 0, spec.target, value.detach())
        elif spec.kind != InputKind.USER_INPUT:
            raise KilnError(f"a package cannot hold {node.name}, which is no tensor")
    return sources


def _static(tensor: torch.Tensor) -> tuple[torch.Tensor, list[str]]:
    return tensor, [str(size) for size in tensor.shape]


def _is_static(program: ExportedProgram) -> bool:
    return not program.range_constraints and not any(
        getattr(node.target, "namespace", "aten") not in ("aten", "higher_order")
        or getattr(node.target, "__name__", "") in ("cond", "while_loop")
        for node in program.graph.nodes
    )


def _record(program: ExportedProgram, compiler: ProgramCompiler) -> Imported | None:
    if not _is_static(program) or not program.example_inputs:
        return None
    sources = _sources(program)
    examples = [x for x in core.flatten(program.example_inputs)[0] if isinstance(x, torch.Tensor)]
    parameters = set(program.graph_signature.parameters)
    # Copies, since the run may write to them.
    tensors = {
        node: examples[own.number].detach().clone(memory_format=torch.contiguous_format)
        if own.tensor is None
        else (own.tensor if own.name in parameters else own.tensor.clone())
        for node, own in sources.items()
    }
    nodes = program.graph.find_nodes(op="placeholder")
    wanted = [k for k, (spec, node) in enumerate(results_of(program)) if is_tensor(node)]
    if any(spec.kind != OutputKind.USER_OUTPUT for spec, _ in results_of(program)) or any(
        own.tensor is None and tensors[node].shape != node.meta["val"].shape
        for node, own in sources.items()
    ):
        return None

    def run(*_: torch.Tensor) -> list[torch.Tensor]:
        results = program.graph_module(*(tensors.get(node, node.meta.get("val")) for node in nodes))
        taken, outputs = set(map(core.storage_address, tensors.values())), []
        for result in (results[k] for k in wanted):
            outputs.append(result.clone() if core.storage_address(result) in taken else result)
            taken.add(core.storage_address(result))
        return outputs

    given, types = tuple(tensors.values()), rules.new_types()
    subject = Subject(run, types, None, is_guarded_by_caller=True)
    recording = Recording(subject, _native.Arguments(types, given, {}), given, {})
    generators = draws.Snapshot(map(draws.default_generator, {x.device for x in given}))
    try:
        outputs = recording.run()
    finally:
        generators.restore()
    tape, importer = recording.tape, compiler.importer()
    if tape.refusal or tape.has_checks or not all(map(elements.spell, tape.recorder.constants)):
        return None
    importer.site_table.places += tape.locator.places
    feeds, _ = _native.import_traces(importer, [(tape.recorder.trace, 0, 0, True)])
    if any(feed.span for feed in feeds):
        return None
    by_id = {id(tensors[node]): own for node, own in sources.items()}

    def source(feed: _native.Feed) -> Source:
        if feed.provenance == _native.Provenance.LITERAL:
            return Source(SourceKind.WEIGHT, 0, "literal", tape.literals[feed.number])
        used = recording.analysis.picked[feed.number]
        own = by_id[id(used)]
        if own.tensor is None:
            return own
        value = (
            own.tensor
            if own.tensor.stride() == used.stride()
            else torch.empty_like(used).copy_(own.tensor)
        )
        return own._replace(kind=SourceKind.STATE if feed.is_written else own.kind, tensor=value)

    inputs = [_static(tensors[node]) for node, own in sources.items() if own.tensor is None]
    arguments = list(map(source, feeds))
    return Imported(
        importer, tape.recorder.constants, arguments, inputs, list(map(_static, outputs))
    )


def _add_node(graph: torch.fx.Graph, op: Any, *operands: Node) -> Node:
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(op, operands)
    example = operands[0].meta["val"]
    node.meta["val"] = example if op is _aten.copy_.default else example.clone()
    return node


def _finish_results(program: ExportedProgram, sources: dict[Node, Source]) -> None:
    """Turns the results that stand for mutations into writes, and gives the others memory."""
    graph, outputs = program.graph, []
    taken = {core.storage_address(node.meta["val"]) for node in sources}
    writes = []
    for spec, node in results_of(program):
        if spec.kind != OutputKind.USER_OUTPUT:
            target = next(own for own in sources if spec.target in (own.name, sources[own].name))
            writes.append((target, node))
        elif is_tensor(node):
            address = core.storage_address(node.meta["val"])
            outputs.append(
                _add_node(graph, _aten.clone.default, node) if address in taken else node
            )
            taken.add(address)
    for target, value in writes:
        _add_node(graph, _aten.copy_.default, target, value)
        if sources[target].kind == SourceKind.WEIGHT:
            sources[target] = sources[target]._replace(kind=SourceKind.STATE)
    graph.output_node().args = (outputs,)


def _add_size_arguments(graph: torch.fx.Graph, inputs: Sequence[Node]) -> dict[Node, Source]:
    """For the symbols that no dimension is simply equal to."""
    sizes = [s for node in inputs for s in node.meta["val"].shape if isinstance(s, torch.SymInt)]
    known, added = set(map(str, sizes)), {}
    for size in sizes:
        exporting.admit_size_one(size)
        for symbol in exporting.symbols_of(size):
            if str(symbol) not in known:
                known.add(str(symbol))
                with graph.inserting_before():
                    node = graph.placeholder(f"size_{symbol}")
                node.meta["val"], added[node] = symbol, Source(SourceKind.SIZE)
    return added


def _trace(given: ExportedProgram, compiler: ProgramCompiler) -> Imported:
    program = exporting.functional_and_basic(given)
    graph, sources = program.graph, _sources(program)
    inputs = [node for node, own in sources.items() if own.kind == SourceKind.INPUT]
    _finish_results(program, sources)
    sources |= _add_size_arguments(graph, inputs)
    for node in reversed(graph.nodes):
        is_constant = node.op == "placeholder" and node not in sources
        if not node.users and (is_constant or str(node.target).startswith("aten.sym_constrain")):
            graph.erase_node(node)
    stable = {node.name for node, own in sources.items() if own.tensor is not None}
    imported = GraphImporter(program.graph_module, stable, compiler.importer())

    def port(node: Any) -> tuple[torch.Tensor, list[str]]:
        return node.meta["val"], [imported.size_text(size) for size in node.meta["val"].shape]

    arguments = [sources[node] for node in graph.find_nodes(op="placeholder")]
    arguments += [Source(SourceKind.WEIGHT, 0, "constant", x) for x in imported.attributes]
    outputs: Any = graph.output_node().args[0]
    return Imported(
        imported.native,
        imported.constants,
        arguments,
        list(map(port, inputs)),
        list(map(port, outputs)),
    )


@torch.no_grad()
def import_program(program: ExportedProgram, compiler: ProgramCompiler) -> Imported:
    try:
        recorded = _record(program, compiler)
    except Refusal:
        recorded = None
    return recorded or _trace(program, compiler)
