"""torch.export, as Kiln's export needs it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export import dynamic_shapes as _shapes
from torch.utils import _pytree


class Declared(NamedTuple):
    """A dimension that is `factor` times a size, plus `constant`. Only a Dim's size has a name."""

    name: str
    least: int
    most: int | None
    factor: int = 1
    constant: int = 0


def _finite(bound: Any) -> int | None:
    return int(bound) if bound is not None and bound < 2**62 else None


def describe_dim(dim: Any, extent: int) -> Declared | None:
    """For an entry of `dynamic_shapes`. Gives None if it is no such."""
    if dim is None or (isinstance(dim, _shapes._DimHint) and dim.type.name == "STATIC"):
        return Declared("", extent, extent)
    if isinstance(dim, int):
        return Declared("", dim, dim)
    if isinstance(dim, _shapes._DimHint):
        return Declared("", 1 if dim.min is None else dim.min, _finite(dim.max))
    if isinstance(dim, _shapes._DerivedDim):
        root = describe_dim(dim.root, extent)
        return root and root._replace(factor=dim.fn(1) - dim.fn(0), constant=dim.fn(0))
    is_dim = isinstance(dim, torch.export.Dim)
    return Declared(dim.__name__, int(dim.min), _finite(dim.max)) if is_dim else None


def linear_sizes(
    program: ExportedProgram, fakes: Sequence[torch.Tensor], shapes: Sequence[torch.Size] | None
) -> tuple[list[tuple[str, int, int | None, int]], list[list[str]]]:
    """Gives the name, the range and the example of each symbol in the inputs' sizes, and the text
    of each size, with s0 for the first symbol. `shapes` are those of real examples."""
    found: dict[Any, tuple[str, int, int | None, int]] = {}

    def text_of(size: Any, example: int | None) -> str:
        if isinstance(size, int):
            return str(size)
        terms = dict(size.node.expr.as_coefficients_dict())
        constant = int(terms.pop(1, 0))
        for term, factor in terms.items():
            bounds = program.range_constraints.get(term) or size.node.shape_env.bound_sympy(term)
            # Tracing takes a size for at least 2, and torch.export then allows 1 all the same.
            least = 1 if bounds.lower == 2 else max(int(bounds.lower), 0)
            is_told = example is not None and len(terms) == 1
            value = int((example - constant) // factor) if is_told else max(least, 2)  # type: ignore[operator]
            if is_told or term not in found:
                found[term] = str(term), least, _finite(bounds.upper), value
        parts = [f"{k}*s{list(found).index(term)}".removeprefix("1*") for term, k in terms.items()]
        return " + ".join(parts + [str(constant)] * bool(constant or not parts))

    dims = [
        [text_of(size, shapes[k][dim] if shapes else None) for dim, size in enumerate(fake.shape)]
        for k, fake in enumerate(fakes)
    ]
    return list(found.values()), dims


def as_exporting() -> contextlib.AbstractContextManager[None]:
    """Libraries then leave out the shortcuts that they choose by looking at data."""
    from torch._export.utils import _compiling_state_context

    return _compiling_state_context()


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


def guards_of(fakes: Sequence[Any]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Gives a test of all that tracing has assumed of the inputs that these stood for."""
    environment: Any = fakes[0].fake_mode.shape_env if fakes else None
    code = environment and environment.produce_guards_expression(fakes, ignore_static=False)
    return lambda inputs: not code or bool(environment.evaluate_guards_expression(code, inputs))


def argument_names(program: ExportedProgram) -> list[str]:
    signature = program.module_call_graph[0].signature
    return list(signature.forward_arg_names or ()) if signature else []
