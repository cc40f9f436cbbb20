"""The symbolic numbers of an exported program. Importing sympy takes a second or more."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions as _functions
from torch.utils._sympy.printers import PythonPrinter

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


def is_arithmetic(expression: Any) -> bool:
    """Says whether it has only what Kiln's integer expressions do."""
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return is_arithmetic(expression.base)
    if type(expression) in INTEGER_FUNCTIONS:
        return all(map(is_arithmetic, expression.args))
    return bool(expression.is_Atom and expression.is_integer)


def guards_on(sizes: Sequence[Any]) -> list[tuple[Any, str, Any]]:
    """What tracing has assumed of them: each is an expression, how it compares with 0, and its
    environment. The expression is None for a guard that is not on integers."""
    environments: list[Any] = [
        size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)
    ]
    found = []
    for environment in environments[:1]:
        for guard in environment.guards:
            for part in sympy.And.make_args(environment.replace(guard.expr)):
                if part.free_symbols:
                    found.append((*_against_zero(part), environment))
    return found


def _against_zero(condition: Any) -> tuple[Any, str]:
    if not isinstance(condition, sympy.Rel):
        return as_arithmetic(condition), "!="
    operator, difference = condition.rel_op, condition.lhs - condition.rhs
    if operator in ("==", "!="):
        return difference, operator
    return (difference if ">" in operator else -difference) - int("=" not in operator), ">="


def as_function(expression: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    source = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
    function: Callable[..., Any] = eval(source, {"math": math, "torch": torch})
    return function
