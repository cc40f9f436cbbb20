"""Makes a variant from a graph of torch.export's, for a model that cannot be recorded.

A recording holds only for data that lead to like sizes, and a package has no eager to go back to.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from kiln import _native
from kiln._base.errors import KilnError
from kiln._export import nesting
from kiln._export.builds import Builds
from kiln._export.fx_importer import GraphImporter
from kiln._export.sizes import Point, Sizes
from kiln._export.sources import (
    ModuleSource,
    ProgramSource,
    Source,
    inputs_of,
    is_tensor,
    stored_tensor,
)
from kiln._export.variant import Argument, CannotServe, ModelFails, Output, Variant
from kiln._native import SourceKind
from kiln._private import core, exporting, expressions

_aten = torch.ops.aten


def _write_assigned(
    buffers: list[tuple[torch.nn.Module, str, torch.Tensor]], results: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Turns each assignment to a buffer into a write, and gives results that outlast those."""
    now = [(owner, name, old, getattr(owner, name)) for owner, name, old in buffers]
    assigned = [(owner, name, old, new) for owner, name, old, new in now if new is not old]
    for _, name, old, new in assigned:
        if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise CannotServe(f"it gives the buffer {name} another shape or dtype")
    results = [x.clone() for x in results] if assigned else results
    values = [new.clone() for *_, new in assigned]
    for (owner, name, old, _), value in zip(assigned, values, strict=True):
        setattr(owner, name, old.copy_(value))
    return results


class _OnTensors(torch.nn.Module):
    """Takes and gives tensors alone, since torch.export refuses objects that it does not know."""

    def __init__(self, source: ModuleSource, encoder: nesting.Encoder) -> None:
        super().__init__()
        self.model, nodes = source.module, []

        def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
            _, args, kwargs = source.call_on(inputs)
            buffers = [
                (owner, *named)
                for owner in source.module.modules()
                for named in owner.named_buffers(recurse=False)
            ]
            nodes.append(encoder.encode(source.module(*args, **kwargs)))
            encoder.tensors = _write_assigned(buffers, encoder.tensors)
            return encoder.tensors

        self._run, self.result = run, nodes.pop

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return self._run(*inputs)


def _trace(
    source: ModuleSource, sizes: Sizes, point: Point, encoder: nesting.Encoder
) -> tuple[ExportedProgram, Any]:
    inputs, limits = source.inputs_at(point, sizes), iter(sizes.limits())
    shapes = [
        [
            Dim.STATIC if text.isdecimal() or size < 2 else Dim.AUTO(max=limit)
            for text, size, limit in zip(texts, x.shape, limits, strict=False)
        ]
        for texts, x in zip(sizes.dims, inputs, strict=True)
    ]
    module = _OnTensors(source, encoder)
    try:
        program = torch.export.export(module, (inputs,), dynamic_shapes=(shapes,))
    except (KilnError, CannotServe):
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise ModelFails(f"torch.export raises {type(error).__name__}: {first_line}") from error
    return program, module.result()


def _add_node(graph: torch.fx.Graph, op: Any, *operands: Node) -> Node:
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(op, operands)
    example = operands[0].meta["val"]
    node.meta["val"] = example if op is _aten.copy_.default else example.clone()
    return node


def _results_of(program: ExportedProgram) -> list[tuple[Any, Any]]:
    results: Any = program.graph.output_node().args[0]
    return list(zip(program.graph_signature.output_specs, results, strict=True))


def _finish_results(program: ExportedProgram) -> set[Node]:
    """Turns the results that stand for mutations into writes, and gives the others memory.

    Gives the placeholders that are written to.
    """
    graph, outputs = program.graph, []
    by_name = {spec.target or node.name: node for spec, node in inputs_of(program)}
    taken = {core.storage_address(node.meta["val"]) for node in by_name.values() if is_tensor(node)}
    writes = {}
    for spec, node in _results_of(program):
        if spec.kind != OutputKind.USER_OUTPUT:
            writes[by_name[spec.target]] = node
        elif is_tensor(node):
            address = core.storage_address(node.meta["val"])
            outputs.append(
                _add_node(graph, _aten.clone.default, node) if address in taken else node
            )
            taken.add(address)
    for target, value in writes.items():
        _add_node(graph, _aten.copy_.default, target, value)
    graph.output_node().args = (outputs,)
    return set(writes)


def _add_size_arguments(graph: torch.fx.Graph, dims: Sequence[Any]) -> list[Node]:
    """For the symbols that no dimension is simply equal to."""
    sizes = [size for size in dims if isinstance(size, torch.SymInt)]
    known, added = set(map(str, sizes)), []
    for symbol in (symbol for size in sizes for symbol in exporting.symbols_of(size)):
        if str(symbol) not in known:
            known.add(str(symbol))
            with graph.inserting_before():
                added.append(graph.placeholder(f"size_{symbol}"))
            added[-1].meta["val"] = symbol
    return added[::-1]


def _arguments(program: ExportedProgram, source: Source) -> dict[Node, Argument]:
    """For each placeholder that is a tensor, once the graph has its writes."""
    arguments, count, specs = {}, 0, inputs_of(program)
    written, prefix = _finish_results(program), "model." * isinstance(source, ModuleSource)
    for spec, node in specs:
        if spec.kind != InputKind.USER_INPUT:
            own = stored_tensor(program, spec, node)
            tensor = source.weights.named.get(spec.target.removeprefix(prefix), own)
            arguments[node] = SourceKind.WEIGHT, source.weights.number_of(tensor, node in written)
        elif is_tensor(node):
            arguments[node], count = (SourceKind.INPUT, count), count + 1
    return arguments


def make_variant(source: Source, sizes: Sizes, builds: Builds, point: Point) -> Variant:
    encoder = nesting.Encoder(numbers_vary=True)
    if isinstance(source, ModuleSource):
        traced, result = _trace(source, sizes, point, encoder)
        program = exporting.functional_and_basic(traced)
    else:
        assert isinstance(source, ProgramSource)
        program = exporting.functional_and_basic(source.program)
        given = [x for spec, x in _results_of(program) if spec.kind == OutputKind.USER_OUTPUT]
        result = source.encode(
            [x.meta["val"] if isinstance(x, Node) else x for x in given], encoder
        )
    graph, arguments = program.graph, _arguments(program, source)
    inputs = [node for node, (kind, _) in arguments.items() if kind == SourceKind.INPUT]
    dims = [size for node in inputs for size in node.meta["val"].shape]
    if isinstance(source, ProgramSource):
        exporting.admit_size_one(dims)
    added = _add_size_arguments(graph, dims)
    arguments |= {node: (SourceKind.NUMBER, k) for k, node in enumerate(added)}
    for node in reversed(graph.nodes):
        is_constant = node.op == "placeholder" and node not in arguments
        if not node.users and (is_constant or str(node.target).startswith("aten.sym_constrain")):
            graph.erase_node(node)
    stable = {node.name for node, (kind, _) in arguments.items() if kind == SourceKind.WEIGHT}
    imported = GraphImporter(program.graph_module, stable, builds.compiler.importer())
    text_of = imported.symbols.text_of
    outputs: Any = graph.output_node().args[0]
    variant = Variant(
        point,
        imported.native,
        imported.constants,
        [arguments[node] for node in graph.find_nodes(op="placeholder")]
        + [(SourceKind.WEIGHT, source.weights.number_of(x)) for x in imported.attributes],
        [text_of(size) or "" for size in dims],
        result,
        [Output(x.meta["val"], list(map(text_of, x.meta["val"].shape))) for x in outputs],
        list(map(text_of, encoder.numbers)),
    )
    guards = expressions.guards_on(dims) if isinstance(source, ModuleSource) else []
    conditions = list(map(imported.symbols.condition_text, guards))
    if None in conditions or "" in variant.input_sizes:
        raise CannotServe("it decides by arithmetic on its sizes that a package cannot repeat")
    builds.compile(variant)
    program_made = variant.routines[0].program
    variant.domain = _native.domain_of(
        program_made, variant.input_sizes, [*filter(None, conditions)]
    )
    return variant
