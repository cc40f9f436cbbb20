"""Reads code as a few kinds of instruction that are the same in every release of Python."""

from types import CodeType
from typing import Any, NamedTuple

from kiln import _native

Kind = _native.InstructionKind


class Instruction(NamedTuple):
    kind: Kind
    value: Any  # a name or a constant
    offset: int
    opcode: int
    argument: int
    marks_call: bool  # it is, or it starts, a callee


def instructions(code: CodeType) -> list[Instruction]:
    return list(map(Instruction._make, _native.decode(code)))
