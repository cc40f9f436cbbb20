"""kiln.export."""

import itertools
import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from kiln import _native
from kiln._base.environment import log
from kiln._base.errors import KilnError
from kiln._base.options import Options
from kiln._export import elements, importing, sources, structure
from kiln._export.summary import Summary, summarize
from kiln._private import exporting
from kiln._programs.compiler import Part, ProgramCompiler

# x86-64-v3 has AVX2, like nearly every such processor since 2015.
_SAFE_CPU_LEVEL = 3


def _choose_target(target: str | Sequence[str] | None, gpus: set[int]) -> tuple[int, int]:
    levels, own = _native.cpu_levels()
    level = min(own, _SAFE_CPU_LEVEL)
    major, minor = torch.cuda.get_device_capability(max(gpus)) if gpus else (0, 0)
    architecture = 10 * major + minor
    for name in [target] if isinstance(target, str) else target or ():
        if name in levels or name == "native":
            level = levels.index(name) + 1 if name in levels else own
        elif not re.fullmatch(r"sm_\d{2,3}", name):
            known = ", ".join(levels)
            raise ValueError(
                f"Kiln has no target {name!r}. It knows {known}, native, and such as sm_90."
            )
        elif not gpus:
            raise ValueError(f"the target {name} is a GPU, and the model has no tensor on one")
        else:
            architecture = int(name.removeprefix("sm_"))
    return level, architecture


def _leaves(values: Sequence[Any], role: str) -> Iterator[structure.Node]:
    """From nodes of the graph, and Python's own values."""
    positions = itertools.count()
    for value in values:
        example = value.meta.get("val") if isinstance(value, torch.fx.Node) else value
        if isinstance(example, torch.Tensor):
            yield {"tensor": next(positions)}
        elif example is None or isinstance(example, bool | int | float | str):
            yield {"constant": example}
        else:
            raise KilnError(
                f"the {role} {value} is a number that varies. A package takes it as a tensor."
            )


def _structures(program: ExportedProgram) -> dict[str, Any]:
    """The arguments as one mapping from their names, in order, and the result."""
    specs = zip(
        program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
    )
    inputs = [
        node if importing.is_tensor(node) else getattr(spec.arg, "value", node)
        for spec, node in specs
        if spec.kind == InputKind.USER_INPUT
    ]
    outputs = [
        node for spec, node in importing.results_of(program) if spec.kind == OutputKind.USER_OUTPUT
    ]
    given, named = structure.encode(program.call_spec.in_spec, _leaves(inputs, "input"))["items"]
    count, known = len(given["items"]), exporting.argument_names(program)
    names = known[:count] if len(known) >= count else [f"input{k}" for k in range(count)]
    return {
        "arguments": {
            "kind": "dict",
            "keys": names + named["keys"],
            "items": given["items"] + named["items"],
        },
        "result": structure.encode(program.call_spec.out_spec, _leaves(outputs, "output")),
    }


def _ports(node: structure.Node, examples: list[tuple[torch.Tensor, list[str]]]) -> list[Any]:
    named = zip(structure.names(node), examples, strict=True)
    return [(name, *elements.type_and_device(name, x), sizes) for name, (x, sizes) in named]


def _stored(arguments: list[importing.Source], held: dict[Any, torch.Tensor]) -> list[Any]:
    """`held` keeps each weight's memory on the CPU, once however many names it has."""
    rows = []
    for kind, number, name, tensor in arguments:
        if tensor is None:
            rows.append((kind, number, name, (0, 0), 0, 0))
            continue
        element, _ = elements.type_and_device(name, tensor)
        last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        span = tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))
        key = span.device, span.data_ptr(), span.nbytes
        if key not in held:
            held[key] = span.cpu()
        rows.append((kind, number, name, element, held[key].data_ptr(), span.nbytes))
    return rows


@torch.no_grad()
def _with_folded_weights(
    given: list[importing.Source], part: Part, compiler: ProgramCompiler
) -> list[importing.Source]:
    """Gives the arguments of the part's program, and so computes what depends on weights alone."""
    own = [given[k] for k in part.sources]
    if part.folding is None:
        return own
    folding = compiler.load(part.folding.program, [], may_recur=False)
    values: Any = folding.run([own[k].tensor for k in part.folding.weights])
    folded = [importing.Source(_native.SourceKind.WEIGHT, 0, "folded", value) for value in values]
    return [own[k] if k >= 0 else folded[~k] for k in part.folding.sources]


def export(
    source: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    path: str | os.PathLike[str],
    dynamic_shapes: Any,
    target: str | Sequence[str] | None,
) -> Summary:
    program = sources.exported_program(source, args, kwargs, dynamic_shapes)
    start, structures = time.perf_counter(), _structures(program)
    examples = [node.meta["val"] for node in program.graph.nodes if importing.is_tensor(node)]
    level, architecture = _choose_target(target, {x.device.index for x in examples if x.is_cuda})
    compiler = ProgramCompiler(Options(), is_for_package=True)
    imported = importing.import_program(program, compiler)
    [part] = compiler.build(
        imported.importer,
        time.perf_counter() - start,
        freezes=True,
        cpu_level=level,
        gpu_architecture=architecture,
    ).parts
    built, arguments = part.program, _with_folded_weights(imported.sources, part, compiler)
    constants = [elements.spell(constant) for constant in imported.constants]
    if None in constants:
        in_python = {
            name for name, _ in built.steps() if name.startswith(("python.", "higher_order."))
        }
        what = ", ".join(sorted(in_python)) or repr(imported.constants[constants.index(None)])
        raise KilnError(
            f"this model needs Python at run time, for {what}, so it cannot be a package"
        )
    held: dict[Any, torch.Tensor] = {}
    _native.write_package(
        os.fspath(path),
        built,
        level,
        architecture,
        _ports(structures["arguments"], imported.inputs),
        _ports(structures["result"], imported.outputs),
        _stored(arguments, held),
        list(filter(None, constants)),
        json.dumps(structures),
    )
    summary = summarize(path)
    log.info("%s", summary)
    return summary
