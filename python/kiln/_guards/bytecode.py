"""Reads code as a few kinds of instruction that are the same in every release of Python."""

import dis
import enum
import functools
import sys
from types import CodeType
from typing import Any, NamedTuple


class Kind(enum.Enum):
    GLOBAL = enum.auto()
    VARIABLE = enum.auto()
    CONSTANT = enum.auto()
    ATTRIBUTE = enum.auto()  # of the value before it
    OF_SUPER = enum.auto()
    WRITE_ATTRIBUTE = enum.auto()
    WRITE_GLOBAL = enum.auto()
    WRITE_VARIABLE = enum.auto()
    NULL = enum.auto()  # stands beside a callee
    ITEM = enum.auto()
    CONTAINS = enum.auto()
    IMPORT = enum.auto()
    IMPORT_FROM = enum.auto()
    MATCH_CLASS = enum.auto()
    CALL = enum.auto()
    OTHER = enum.auto()


class Instruction(NamedTuple):
    kind: Kind
    value: Any  # a name, a constant or a count
    offset: int
    opcode: int
    argument: int
    marks_call: bool = False  # it is, or it starts, a callee


# From 3.13 on, the null follows the callee.
NULL_COMES_FIRST = sys.version_info < (3, 13)
_HAS_LOAD_METHOD = sys.version_info < (3, 12)
_SUBSCRIPT = 26  # an argument of BINARY_OP, from 3.14 on

_KINDS = {
    dis.opmap[name]: kind
    for kind, names in {
        Kind.GLOBAL: "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
        Kind.VARIABLE: "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_DEREF",
        Kind.CONSTANT: "LOAD_CONST LOAD_SMALL_INT",
        Kind.ATTRIBUTE: "LOAD_ATTR LOAD_METHOD",
        Kind.OF_SUPER: "LOAD_SUPER_ATTR",
        Kind.WRITE_ATTRIBUTE: "STORE_ATTR DELETE_ATTR",
        Kind.WRITE_GLOBAL: "STORE_GLOBAL DELETE_GLOBAL",
        Kind.WRITE_VARIABLE: "STORE_FAST STORE_DEREF",
        Kind.NULL: "PUSH_NULL",
        Kind.ITEM: "BINARY_SUBSCR",
        Kind.CONTAINS: "CONTAINS_OP",
        Kind.IMPORT: "IMPORT_NAME",
        Kind.IMPORT_FROM: "IMPORT_FROM",
        Kind.MATCH_CLASS: "MATCH_CLASS",
        Kind.CALL: "CALL CALL_KW",
    }.items()
    for name in names.split()
    if name in dis.opmap
}
_PAIRS = {
    dis.opmap[name]: kinds
    for name, kinds in {
        "LOAD_FAST_LOAD_FAST": (Kind.VARIABLE, Kind.VARIABLE),
        "LOAD_FAST_BORROW_LOAD_FAST_BORROW": (Kind.VARIABLE, Kind.VARIABLE),
        "STORE_FAST_LOAD_FAST": (Kind.WRITE_VARIABLE, Kind.VARIABLE),
        "STORE_FAST_STORE_FAST": (Kind.WRITE_VARIABLE, Kind.WRITE_VARIABLE),
    }.items()
    if name in dis.opmap
}
_IDLE = frozenset(
    dis.opmap[name]
    for name in ("CACHE", "NOP", "PRECALL", "KW_NAMES", "NOT_TAKEN", "RESUME")
    if name in dis.opmap
)
_NAMED = (Kind.WRITE_ATTRIBUTE, Kind.WRITE_GLOBAL, Kind.IMPORT, Kind.IMPORT_FROM)


def _value_of(code: CodeType, kind: Kind, name: str, argument: int) -> tuple[Any, bool]:
    if name == "LOAD_GLOBAL" or (name == "LOAD_ATTR" and not _HAS_LOAD_METHOD):
        return code.co_names[argument >> 1], bool(argument & 1)
    if kind is Kind.VARIABLE or kind is Kind.WRITE_VARIABLE:
        return code._varname_from_oparg(argument), False  # type: ignore[attr-defined]
    if kind is Kind.ATTRIBUTE or kind is Kind.GLOBAL or kind in _NAMED:
        return code.co_names[argument], name == "LOAD_METHOD"
    if kind is Kind.OF_SUPER:
        return code.co_names[argument >> 2], bool(argument & 1)
    return code.co_consts[argument] if name == "LOAD_CONST" else argument, False


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[Instruction]:
    found, high, raw = [], 0, code.co_code
    for offset in range(0, len(raw), 2):
        if (opcode := raw[offset]) in _IDLE:
            continue
        argument, high = high | raw[offset + 1], 0
        if opcode == dis.EXTENDED_ARG:
            high = argument << 8
        elif kind := _KINDS.get(opcode):
            value, marks_call = _value_of(code, kind, dis.opname[opcode], argument)
            found.append(Instruction(kind, value, offset, opcode, argument, marks_call))
        elif opcode in _PAIRS:
            for kind, number in zip(_PAIRS[opcode], divmod(argument, 16), strict=True):
                value, _ = _value_of(code, kind, "", number)
                found.append(Instruction(kind, value, offset, opcode, number))
        else:
            is_item = argument == _SUBSCRIPT and dis.opname[opcode] == "BINARY_OP"
            kind = Kind.ITEM if is_item else Kind.OTHER
            found.append(Instruction(kind, None, offset, opcode, argument))
    return found


def jump_target(code: CodeType, jump: Instruction) -> int:
    """Of a jump forward, whose distance counts from after its cache."""
    raw, start = code.co_code, jump.offset + 2
    while not raw[start]:
        start += 2
    return start + 2 * jump.argument


def is_merge(code: CodeType, first: int, last: int) -> bool:
    """Whether a jump forward arrives after the instruction `first`, and not after `last`."""
    steps = instructions(code)
    return any(
        steps[first].offset < jump_target(code, step) <= steps[last].offset
        for step in steps[:first]
        if step.opcode in dis.hasjrel and "BACKWARD" not in dis.opname[step.opcode]
    )
