"""Translates PyTorch's symbolic numbers into Kiln's."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch

from kiln import _native
from kiln._private import expressions

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_UNBOUNDED = 2**63 - 1
# The size that kernels are tuned for when the example gives none.
_GUESS = 4096

# Has the program call a function on some arguments, and bind a size to the result.
Evaluate = Callable[[Callable[..., Any], list[Any], _native.Size], None]


class Symbols:
    """Floats and booleans are sizes too: a float's size holds its bits."""

    def __init__(self, importer: _native.Importer, evaluate: Evaluate) -> None:
        self._importer = importer
        self._evaluate = evaluate
        self._known: dict[Any, _native.Size] = {}

    def size(self, value: int | torch.SymInt) -> int | _native.Size:
        return value if isinstance(value, int) else self._translate(*expressions.symbolic(value))

    def stride(self, value: int | torch.SymInt) -> int | _native.Size:
        """PyTorch's strides count an empty dimension as one. An empty tensor may have any."""
        if isinstance(value, int):
            return value
        expression, environment = expressions.symbolic(value)
        return self._translate(expressions.without_floors_of_one(expression), environment)

    def argument(self, value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
        expression, environment = expressions.symbolic(value)
        if isinstance(value, torch.SymInt):
            return self._translate(expression, environment)
        if isinstance(value, torch.SymBool):
            return (
                self._translate(expression, environment).as_bool()
                if expression.free_symbols
                else bool(expression)
            )
        if not expression.free_symbols:
            return float(expression)
        if expression.is_integer:
            expression = sympy.Mul(1.0, expression)
        return self._computed(expression, environment).as_float()

    def text_of(self, value: int | torch.SymInt) -> str | None:
        """Gives None where only Python could work it out."""
        return str(value) if isinstance(value, int) else self._text(*expressions.symbolic(value))

    def condition_text(self, guard: tuple[Any, str, Any]) -> str | None:
        expression, relation, environment = guard
        text = self._text(expression, environment)
        return text and f"{text} {relation} 0"

    def _text(self, expression: Any, environment: Any) -> str | None:
        if expression is None or not expressions.is_arithmetic(expression):
            return None
        is_known = expression.free_symbols <= self._known.keys()
        return str(self._translate(expression, environment)) if is_known else None

    def bound_by(self, value: Any) -> _native.Size | None:
        """The size that this number gives its value to, if it is the first to mention one."""
        if not isinstance(value, SYMBOLIC):
            return None
        expression, environment = expressions.symbolic(value)
        if (
            isinstance(value, torch.SymBool)
            and isinstance(expression, sympy.Eq)
            and expression.rhs == 1
        ):
            expression = expression.lhs
        return self._computed(expression, environment) if expression.is_Symbol else None

    def are_known(self, value: Any) -> bool:
        return not isinstance(value, SYMBOLIC) or all(
            symbol in self._known for symbol in expressions.symbolic(value)[0].free_symbols
        )

    def _translate(self, expression: Any, environment: Any) -> _native.Size:
        if expression not in self._known:
            self._known[expression] = self._build(expression, environment)
        return self._known[expression]

    def _build(self, expression: Any, environment: Any) -> _native.Size:
        if expression.is_Integer:
            return self._importer.constant_size(int(expression))
        if (arithmetic := expressions.as_arithmetic(expression)) is not None:
            return self._translate(arithmetic, environment)
        method = expressions.INTEGER_FUNCTIONS.get(type(expression))
        operands = expression.args
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            method, operands = "mul", [expression.base] * int(expression.exp)
        if method is None or not all(operand.is_integer for operand in operands):
            return self._computed(expression, environment)
        sizes = (self._translate(operand, environment) for operand in operands)
        return functools.reduce(getattr(_native.Size, method), sizes)

    def _computed(self, expression: Any, environment: Any) -> _native.Size:
        """A new size. Unless it stands for a symbol, Python works it out at run time."""
        if expression in self._known:
            return self._known[expression]
        lo, hi, hint = -_UNBOUNDED, _UNBOUNDED, 0
        if getattr(expression, "is_integer", False):
            least, most, example = expressions.integer_facts(expression, environment)
            lo, hi = int(max(least, lo)), int(min(most, hi))
            hint = min(max(_GUESS, lo), hi) if example is None else example
        size = self._known[expression] = self._importer.new_size(lo, hi, hint)
        if not expression.is_Symbol:
            symbols = sorted(expression.free_symbols, key=str)
            sizes = [self._computed(symbol, environment) for symbol in symbols]
            arguments = [
                s if symbol.is_integer else s.as_float()
                for symbol, s in zip(symbols, sizes, strict=True)
            ]
            self._evaluate(expressions.as_function(expression, symbols), arguments, size)
        return size
