"""torch.export, as Kiln's export needs it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export import dynamic_shapes as _shapes
from torch.utils import _pytree
from torch.utils._sympy.value_ranges import ValueRanges

from kiln._private import eager


def map_with_shapes(
    function: Callable[[torch.Tensor, Any], torch.Tensor],
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    shapes: Any,
) -> Any:
    """Replaces each tensor, given its entry in `dynamic_shapes`."""
    replaced: dict[int, torch.Tensor] = {}

    def visit(_path: Any, value: Any, shape: Any) -> None:
        if isinstance(value, torch.Tensor):
            replaced[id(value)] = function(value, shape)

    combined = _shapes._combine_args(module, args, kwargs)
    # A malformed one is left to torch.export, which explains it.
    with contextlib.suppress(torch._dynamo.exc.UserError):
        if isinstance(shapes, dict | tuple | list):
            tree = combined if isinstance(shapes, dict) else type(shapes)(combined.values())
            _shapes._tree_map_with_path(visit, tree, shapes, tree_name="inputs")
    return _pytree.tree_map(lambda value: replaced.get(id(value), value), (args, kwargs))


@contextlib.contextmanager
def stand_ins_for(type_names: Sequence[str], base: type) -> Iterator[None]:
    """Lets a saved program load though the classes of its arguments or results are unknown."""
    made = []
    for name in set(type_names).difference(_pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE):
        module, _, own = name.rpartition(".")
        made.append(cls := type(own, (base,), {"__module__": module}))
        _pytree._private_register_pytree_node(
            cls,
            lambda record: (list(record.values()), list(record)),
            lambda values, keys, cls=cls: cls(zip(keys, values, strict=True)),  # type: ignore[misc]
            serialized_type_name=name,
        )
    try:
        yield
    finally:
        for cls in made:
            _pytree._deregister_pytree_node(cls)


def functional_and_basic(program: ExportedProgram) -> ExportedProgram:
    """Without mutation, and with composite ops broken up as autograd would."""
    table: Any = torch.export.default_decompositions().materialize()
    wanted = {op: f for op, f in table.items() if eager.decomposition(op)}
    basic: ExportedProgram = program.run_decompositions(wanted)
    return basic


def admit_size_one(size: torch.SymInt) -> None:
    """Tracing takes a dynamic size for at least 2, and torch.export then allows 1 all the same."""
    environment: Any = size.node.shape_env
    ranges = environment.var_to_range
    for symbol in size.node.expr.free_symbols:
        if ranges[symbol].lower <= 2:
            ranges[symbol] = ValueRanges(1, ranges[symbol].upper)


def symbols_of(size: torch.SymInt) -> list[torch.SymInt]:
    environment: Any = size.node.shape_env
    return [
        environment.create_symintnode(symbol, hint=None)
        for symbol in sorted(size.node.expr.free_symbols, key=str)
    ]


def argument_names(program: ExportedProgram) -> list[str]:
    signature = program.module_call_graph[0].signature
    return list(signature.forward_arg_names or ()) if signature else []
