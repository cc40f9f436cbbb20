"""Dynamo, AOTAutograd and their symbolic numbers. Importing these takes a second or more."""

import contextlib
import gc
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import sympy
import torch
import torch._prims.rng_prims
from torch.fx import GraphModule
from torch.utils._sympy import functions as _functions
from torch.utils._sympy.printers import PythonPrinter

run_and_save_rng_state = torch._prims.rng_prims.run_and_save_rng_state
run_with_rng_state = torch._prims.rng_prims.run_with_rng_state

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


def example_result(
    beside: Any, op: Callable[..., Any], given: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """What the op gives for its operands' examples. `beside` is any example of the same graph."""
    given, named = torch.fx.map_arg((given, named), lambda node: node.meta["val"])
    with beside.fake_mode:
        return op(*given, **named)


def example_geometry(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """The sizes and strides on the example input, with no guard. Data gives a size of 2."""

    def value(number: int | torch.SymInt) -> int:
        if isinstance(number, int):
            return number
        expression, environment = symbolic(number)
        known = expression.xreplace(environment.backed_var_to_val)
        return int(
            known
            if isinstance(known, int)
            else known.xreplace(dict.fromkeys(known.free_symbols, 2))
        )

    return [value(size) for size in tensor.shape], [value(stride) for stride in tensor.stride()]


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


def without_floors_of_one(expression: Any) -> Any:
    def is_floor(part: Any) -> bool:
        return (
            INTEGER_FUNCTIONS.get(type(part)) == "max" and len(part.args) == 2 and part.args[0] == 1
        )

    return expression.replace(is_floor, lambda part: part.args[1])


def as_arithmetic(condition: Any) -> Any:
    """A condition on integers as an expression that is 1 or 0. Otherwise None."""

    def clamped(x: Any) -> Any:
        return _functions.Min(_functions.Max(x, 0, evaluate=False), 1, evaluate=False)

    if isinstance(condition, sympy.Rel) and all(side.is_integer for side in condition.args):
        above, below = (
            clamped(condition.lhs - condition.rhs),
            clamped(condition.rhs - condition.lhs),
        )
        by_operator = {
            ">": above,
            "<": below,
            ">=": 1 - below,
            "<=": 1 - above,
            "!=": above + below,
        }
        return by_operator.get(condition.rel_op, 1 - above - below)
    if isinstance(condition, sympy.Piecewise) and condition.args[1:] == ((0, True),):
        value, flag = condition.args[0]
        return as_arithmetic(flag) if value == 1 else None
    if not isinstance(condition, sympy.And | sympy.Or | sympy.Not):
        return None
    parts = [as_arithmetic(part) for part in condition.args]
    if None in parts:
        return None
    if isinstance(condition, sympy.Not):
        return 1 - parts[0]
    return sympy.Mul(*parts) if isinstance(condition, sympy.And) else clamped(sympy.Add(*parts))


def as_function(expression: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    source = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
    function: Callable[..., Any] = eval(source, {"math": math, "torch": torch})
    return function


def stable_inputs() -> Sequence[int]:
    """The positions of parameters and their like, for the forward graph being compiled."""
    context = torch._guards.TracingContext.try_get()
    return context.fw_metadata.static_input_indices if context and context.fw_metadata else ()


def decline_donated_buffers() -> None:
    """Kiln never overwrites what is saved. With any donated, AOTAutograd refuses retain_graph."""
    context = torch._guards.TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def graph_break(module: GraphModule) -> tuple[str, str] | None:
    """Why Dynamo ended this graph early, and at which line."""
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break or not cause.user_stack:
        return None
    frame = cause.user_stack[-1]
    return str(cause.reason).partition("\n")[0], f"{frame.filename}:{frame.lineno}"


def wants_full_graph() -> bool:
    """Whether the function that Dynamo is tracing was compiled with fullgraph=True."""
    from torch._dynamo import symbolic_convert

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and bool(tracer.one_graph)


def failed_guard() -> tuple[str, str, CodeType] | None:
    """Why Dynamo is tracing a function once more, the line if it gives one, and the function."""
    from torch._dynamo import symbolic_convert, utils

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    context = torch._guards.CompileContext.current_compile_id()
    if tracer is None or context is None or not context.frame_compile_id:
        return None
    code = tracer.f_code
    failures = utils.guard_failures.get(code)
    if not failures:
        return None
    # Each earlier trace has added one, the latest used first. A comment may give the user's line.
    text = str(failures[-context.frame_compile_id :][0]).partition("\n")[0]
    guard = re.sub(r"^[\d/]+: ", "", text.partition("  #")[0]).strip()
    line = re.search(r"# (\S+:\d+) in ", text)
    return f"a guard fails: {guard}", line[1] if line else "", code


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


@contextlib.contextmanager
def _tracing_settings() -> Iterator[None]:
    from torch._functorch import config

    # Tracing makes many objects that stay alive, which the collector would only visit in vain.
    collects = gc.isenabled()
    gc.disable()
    try:
        # The first two would leave eager's stream of random numbers. The partitioner's CSE imports
        # most of Inductor, and Kiln has its own.
        with config.patch(
            functionalize_rng_ops=False, graphsafe_rng_functionalization=False, cse=False
        ):
            yield
    finally:
        if collects:
            gc.enable()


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

    @_tracing_settings()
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


def needs_tracing(target: Any) -> bool:
    """Whether a node of a Dynamo graph means something else, or nothing, when run eagerly."""
    home = getattr(target, "__module__", None) or ""
    return isinstance(target, torch._ops.HigherOrderOperator) or home.startswith(
        ("torch._ops._c10d", "torch._ops.streams", "torch._ops.inductor", "torch._dynamo")
    )
