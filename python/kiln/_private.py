"""Every use of PyTorch's private API, so that a new release has one file to break."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule
from torch.utils import _pytree
from torch.utils._sympy import functions as _functions
from torch.utils._sympy.printers import PythonPrinter

OpOverload = torch._ops.OpOverload
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten

# Within this, ops skip autograd and the tracking of views and versions, which AOTAutograd has done.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

# The sympy functions that Kiln's integer expressions have, by the name of their method.
INTEGER_FUNCTIONS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    _functions.FloorDiv: "floor_div",
    _functions.CleanDiv: "floor_div",
    _functions.Mod: "mod",
    _functions.PythonMod: "mod",
    sympy.Mod: "mod",
    _functions.Min: "min",
    sympy.Min: "min",
    _functions.Max: "max",
    sympy.Max: "max",
}


class Signature(NamedTuple):
    name: str
    parameters: list[tuple[str, Any]]  # names and defaults
    keywords: tuple[str, ...]  # the last parameters, which must be passed by name
    has_effect: bool
    mutates: bool
    shares_memory: bool


@functools.cache
def signature(op: OpOverload) -> Signature:
    schema = op._schema
    is_builtin = op.namespace in ("aten", "prims")
    return Signature(
        name=str(op),
        parameters=[(argument.name, argument.default_value) for argument in schema.arguments],
        keywords=tuple(argument.name for argument in schema.arguments if argument.kwarg_only),
        has_effect=torch.Tag.nondeterministic_seeded in op.tags
        or not is_builtin
        or not schema.returns
        or schema.is_mutable,
        mutates=schema.is_mutable,
        shares_memory=not is_builtin
        or "unsafe" in schema.name
        or any(argument.alias_info for argument in schema.arguments),
    )


def fastest_entry(op: OpOverload) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return op._op if type(op) is OpOverload else op


def is_plain_tensor(value: torch.Tensor) -> bool:
    """Whether its elements are simply the numbers that its strides point at."""
    return (
        value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and not value._is_zerotensor()
    )


def symbolic(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> tuple[Any, Any]:
    """A symbolic number's sympy expression, and the environment that knows its symbols."""
    return value.node.expr, value.node.shape_env


def integer_facts(expression: Any, environment: Any) -> tuple[float, float, int | None]:
    """The least and greatest value, and the example's value if there is one."""
    bounds = environment.bound_sympy(expression)
    lo, hi = (
        int(b) if isinstance(b, sympy.Integer) else s * math.inf
        for b, s in ((bounds.lower, -1), (bounds.upper, 1))
    )
    example = expression.xreplace(environment.backed_var_to_val)
    return lo, hi, int(example) if isinstance(example, sympy.Integer | int) else None


def as_function(expression: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    source = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
    function: Callable[..., Any] = eval(source, {"math": math, "torch": torch})
    return function


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out of `function`."""
    from torch._dynamo import disable

    wrapped: Callable[..., Any] = disable(function)
    return wrapped


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass the arguments as one list, which `function` may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def min_cut(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, inputs, **settings)


def through_aot_autograd(
    module: GraphModule,
    inputs: Sequence[Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    partition: Callable[..., Any],
) -> Callable[..., Any]:
    """Traces a Dynamo graph to ATen graphs, and has `forward` and `backward` compile them."""
    from torch._dynamo.utils import flatten_graph_inputs
    from torch._functorch.aot_autograd import aot_module_simplified

    def trace(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return untraced(
            aot_module_simplified(
                module,
                inputs,
                fw_compiler=forward,
                bw_compiler=untraced(backward),
                partition_fn=partition,
                keep_inference_input_mutations=True,
            )
        )

    if any(isinstance(value, list | tuple | dict) for value in inputs):
        flattened: Callable[..., Any] = flatten_graph_inputs(module, inputs, trace)
        return flattened
    return trace(module, inputs)
