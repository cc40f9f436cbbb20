"""Finds out what a running frame passes to a call, which no event of the interpreter tells."""

import dis
import functools
import inspect
import types
from typing import Any, NamedTuple

import torch

from kiln._guards.bytecode import NULL_COMES_FIRST, Instruction, Kind, instructions, jump_target

UNKNOWN: Any = object()
_ROOTS = (Kind.GLOBAL, Kind.VARIABLE, Kind.CONSTANT)


class Expression(NamedTuple):
    """A global, a variable or a constant, followed by names of attributes and keys of items."""

    kind: Kind
    root: Any
    steps: tuple["str | Expression", ...] = ()

    def then(self, step: "str | Expression") -> "Expression":
        return self._replace(steps=(*self.steps, step))


# None stands for anything else.
Operands = tuple[Expression | None, ...]


def _apply(step: Instruction, stack: list[Expression | None]) -> None:
    name = dis.opname[step.opcode]
    if step.kind in _ROOTS:
        stack += [None] * step.marks_call + [Expression(step.kind, step.value)]
    elif step.kind is Kind.ATTRIBUTE:
        owner = stack.pop()
        stack += [None, None] if step.marks_call else [owner and owner.then(step.value)]
    elif step.kind is Kind.ITEM:
        key, owner = stack.pop(), stack.pop()
        stack.append(owner and key and owner.then(key))
    elif step.kind is Kind.CALL:
        stack[-step.argument - (3 if name == "CALL_KW" else 2) :] = [None]
    elif step.kind is Kind.WRITE_VARIABLE:
        stack[:] = [None] * (len(stack) - 1)
    else:
        argument = step.argument if step.opcode >= dis.HAVE_ARGUMENT else None
        depth = len(stack) + dis.stack_effect(step.opcode, argument, jump=name == "FOR_ITER")
        kept = depth if name.startswith(("POP_", "JUMP")) else min(len(stack), depth - 1)
        stack[:] = stack[: 0 if name == "SWAP" else max(kept, 0)]
        stack += [None] * (depth - len(stack))


def operands_after(code: types.CodeType, callee: int) -> tuple[int, Operands]:
    """For the callee that ends with this instruction: the offset of its call, and its arguments."""
    stack: list[Expression | None] = []
    merges, resume = set(), 0
    following = instructions(code)[callee + 1 :]
    for step in (
        following[1:] if following[0].kind is Kind.NULL and not NULL_COMES_FIRST else following
    ):
        if step.offset < resume:
            continue
        if step.offset in merges and stack:
            stack[-1] = None
        if step.kind is Kind.CALL and len(stack) <= step.argument + 1:
            return step.offset, tuple(stack)
        name = dis.opname[step.opcode]
        if "BACKWARD" in name or name == "CALL_FUNCTION_EX" or name.startswith("RETURN"):
            break
        if step.opcode in dis.hasjrel:
            merges.add(jump_target(code, step))
            resume = jump_target(code, step) if name in ("JUMP_FORWARD", "FOR_ITER") else 0
        try:
            _apply(step, stack)
        except IndexError:  # It was no callee after all.
            break
    return -1, ()


@functools.lru_cache(maxsize=4096)
def calls_of(code: types.CodeType, name: str) -> dict[int, Operands]:
    """The arguments of each call of the global with this name, by the call's offset."""
    return dict(
        operands_after(code, k)
        for k, step in enumerate(instructions(code))
        if step.kind is Kind.GLOBAL and step.value == name
    )


def _attribute(owner: Any, name: str) -> Any:
    cls = type(owner)
    if not isinstance(cls.__getattribute__, types.WrapperDescriptorType):
        return UNKNOWN
    if name == "__class__":
        return cls
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN and getattr(cls, "__getattr__", None) is torch.nn.Module.__getattr__:
        tables = (vars(owner).get(table, {}) for table in ("_parameters", "_buffers", "_modules"))
        return next((table[name] for table in tables if name in table), UNKNOWN)
    if isinstance(found, types.MemberDescriptorType | types.GetSetDescriptorType):
        return getattr(owner, name, UNKNOWN)
    is_computed = (
        hasattr(type(found), "__get__") and getattr(owner, "__dict__", {}).get(name) is None
    )
    return UNKNOWN if is_computed else found


def _item(owner: Any, key: Any) -> Any:
    if type(owner) in (list, tuple, dict) and type(key) in (int, str):
        try:
            return owner[key]
        except (LookupError, TypeError):
            pass
    return UNKNOWN


def evaluate(expression: Expression | None, frame: types.FrameType) -> Any:
    """Its value in the frame, or UNKNOWN. None of the user's code runs for it."""
    if expression is None:
        return UNKNOWN
    kind, value, steps = expression
    if kind is Kind.VARIABLE:
        value = frame.f_locals.get(value, UNKNOWN)
    elif kind is Kind.GLOBAL:
        value = frame.f_globals.get(value, frame.f_builtins.get(value, UNKNOWN))
    for step in steps:
        if value is not UNKNOWN:
            is_name = isinstance(step, str)
            value = _attribute(value, step) if is_name else _item(value, evaluate(step, frame))  # type: ignore[arg-type]
    return value
