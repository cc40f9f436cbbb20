"""What kiln.export is given: a module with its example, or an exported program."""

import abc
import inspect
import os
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from kiln._base import places
from kiln._base.errors import KilnError
from kiln._compile import late_binding
from kiln._compile.module import link_of
from kiln._export import declarations, nesting
from kiln._export.graphs import Graph, is_tensor
from kiln._export.sizes import UNBOUNDED, Point, Size, Sizes
from kiln._export.weights import Weights
from kiln._loading import structure
from kiln._private import core, exporting

# In the JSON of a TreeSpec, which is itself a string within JSON.
_TYPE_NAME = re.compile(r'\\"type\\": \\"([\w.]+)\\"')


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Source(abc.ABC):
    # One mapping from the arguments' names, in order.
    arguments: structure.Node
    examples: list[torch.Tensor]
    sizes: Sizes
    weights: Weights
    # It is set if a call runs that, and no code of the user's.
    graph: Graph | None = None
    # Whether torch.compiler says yes when the model asks if it is being compiled or exported.
    is_told = True

    def __init__(self) -> None:
        # The files whose code has asked that.
        self.askers: set[str] = set()

    @property
    def asks_in_users_code(self) -> bool:
        """What the user does for an export alone is meant, and need not agree with eager."""
        return any(places.is_the_users(x) and not places.is_installed(x) for x in self.askers)

    def inputs_at(self, point: Point, sizes: Sizes) -> list[torch.Tensor]:
        """The examples, cut or repeated, so that they still hold values that the model takes."""
        inputs = []
        for example, shape in zip(self.examples, sizes.shapes_at(point), strict=True):
            tensor = example if example.numel() else example.new_zeros(shape)
            for dim, size in enumerate(shape):
                if size != tensor.size(dim):
                    positions = torch.arange(size, device=tensor.device) % tensor.size(dim)
                    tensor = tensor.index_select(dim, positions)
            inputs.append(tensor.new_empty(shape).copy_(tensor))
        return inputs

    @abc.abstractmethod
    def call_on(self, inputs: Sequence[torch.Tensor]) -> Call: ...

    @abc.abstractmethod
    def encode(self, result: Any, encoder: nesting.Encoder) -> structure.Node: ...


def _positional_names(module: torch.nn.Module, args: Sequence[Any]) -> list[str]:
    signature, names = inspect.signature(module.forward), []
    for name, value in signature.bind_partial(*args).arguments.items():
        is_many = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{k}" for k in range(len(value))] if is_many else [name]
    return names


class ModuleSource(Source):
    def __init__(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
    ) -> None:
        super().__init__()
        self.module, given = module, nesting.tensors_in((args, kwargs))
        if isinstance(shapes, torch.export.AdditionalInputs):
            shapes = shapes.dynamic_shapes(module, args, kwargs)
        # A tensor that is given twice is two inputs.
        self._given = args, kwargs = nesting.with_tensors((args, kwargs), torch.Tensor.detach)
        encoder = nesting.Encoder()
        self.arguments = {
            "kind": "dict",
            "keys": [*_positional_names(module, args), *kwargs],
            "items": [encoder.encode(value) for value in (*args, *kwargs.values())],
        }
        self.examples = encoder.tensors
        if isinstance(shapes, torch.export.ShapesCollection):
            declared = [shapes[x] for x in given]
        else:
            by_id = declarations.shapes_by_tensor(module, args, kwargs, shapes or {})
            declared = [by_id.get(id(x)) for x in self.examples]
        self.sizes = declarations.read([*structure.names(self.arguments)], self.examples, declared)
        buffers = dict(module.named_buffers(remove_duplicate=False))
        named = dict(module.named_parameters(remove_duplicate=False)) | buffers
        self.weights = Weights(named, buffers.keys() - module.state_dict().keys())

    def call_on(self, inputs: Sequence[torch.Tensor]) -> Call:
        by_id = dict(zip(map(id, self.examples), inputs, strict=True))
        args, kwargs = nesting.with_tensors(self._given, lambda example: by_id[id(example)])
        return Call(late_binding.call_of(self.module), args, kwargs)

    def encode(self, result: Any, encoder: nesting.Encoder) -> structure.Node:
        return encoder.encode(result)


class ProgramSource(Source):
    graph: Graph

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.program, self.graph = program, Graph(program)
        self._read_arguments(self.graph.given)
        self._read_sizes(self.graph.fake_inputs)
        stored = self.graph.stored
        self.weights = Weights({**program.state_dict, **stored}, stored.keys() - program.state_dict)

    def _read_arguments(self, given: list[tuple[Any, torch.fx.Node]]) -> None:
        encoder, leaves = nesting.Encoder(), []
        for spec, node in given:
            value = node.meta["val"] if is_tensor(node) else getattr(spec.arg, "value", node)
            if value is node:
                raise KilnError(
                    f"the input {node} is a number that varies. A package takes it as a tensor."
                )
            leaves.append(encoder.encode(value))
        by_place, named = nesting.from_spec(self.program.call_spec.in_spec, iter(leaves))["items"]
        count, known = len(by_place["items"]), exporting.argument_names(self.program)
        names = known[:count] if len(known) >= count else [f"input{k}" for k in range(count)]
        items = by_place["items"] + named["items"]
        self.arguments = {"kind": "dict", "keys": names + named["keys"], "items": items}

    def _read_sizes(self, fakes: list[torch.Tensor]) -> None:
        real = core.flatten(self.program.example_inputs)[0]
        real = [x.detach() for x in real if isinstance(x, torch.Tensor)]
        shapes = [x.shape for x in real] if len(real) == len(fakes) else None
        symbols, dims = exporting.linear_sizes(self.program, fakes, shapes)
        self.sizes = Sizes(dims=dims)
        for name, least, most, example in symbols:
            self.sizes.add(Size(name, least, most or UNBOUNDED, example, is_promised=True))
        self.examples = (
            real if shapes else [torch.zeros(0, dtype=x.dtype, device=x.device) for x in fakes]
        )

    def call_on(self, inputs: Sequence[torch.Tensor]) -> Call:
        return Call(self.graph.run, (list(self.graph.stored.values()), *inputs), {})

    def encode(self, result: Any, encoder: nesting.Encoder) -> structure.Node:
        return nesting.from_spec(self.program.call_spec.out_spec, map(encoder.encode, result))


def _read_program(path: str) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            texts = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
    except zipfile.BadZipFile:
        raise KilnError(f"{path} is not a .pt2 file that torch.export.save wrote") from None
    names = [name for text in texts for name in _TYPE_NAME.findall(text.decode(errors="replace"))]
    unknown = [name for name in names if name != "collections.namedtuple"]
    with exporting.stand_ins_for(unknown, structure.Record):
        return torch.export.load(path)


def source_of(given: Any, args: Any, kwargs: Mapping[str, Any] | None, shapes: Any) -> Source:
    if isinstance(given, torch.nn.Module):
        if args is None and kwargs is None:
            raise TypeError("kiln.export needs example arguments for a module")
        if isinstance(args, Mapping):
            args, kwargs = (), {**args, **(kwargs or {})}
        positional = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
        link = link_of(given)
        return ModuleSource(
            link.original if link else given, positional, {**(kwargs or {})}, shapes
        )
    if not isinstance(given, ExportedProgram | str | os.PathLike):
        kind = type(given).__name__
        raise TypeError(
            f"kiln.export takes a module, an ExportedProgram or a .pt2 file, not {kind}"
        )
    if args is not None or kwargs is not None or shapes is not None:
        raise TypeError("an exported program has its own example arguments and dynamic shapes")
    if isinstance(given, ExportedProgram):
        return ProgramSource(given)
    return ProgramSource(_read_program(os.fspath(given)))
