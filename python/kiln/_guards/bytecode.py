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
    marks_call: bool  # it is, or it starts, a callee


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
# Which table each opcode's argument points into, and how many bits of flags come before the index.
_NAMES, _VARIABLES, _CONSTANTS, _NUMBER = range(4)
_NAMED = (Kind.ATTRIBUTE, Kind.GLOBAL, Kind.IMPORT, Kind.IMPORT_FROM, Kind.OF_SUPER)
_FLAG_BITS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(not _HAS_LOAD_METHOD), "LOAD_SUPER_ATTR": 2}


def _table_of(kind: Kind, name: str) -> int:
    if kind in (Kind.VARIABLE, Kind.WRITE_VARIABLE):
        return _VARIABLES
    if kind in (*_NAMED, Kind.WRITE_ATTRIBUTE, Kind.WRITE_GLOBAL):
        return _NAMES
    return _CONSTANTS if name == "LOAD_CONST" else _NUMBER


_DECODING = {
    opcode: (kind, _table_of(kind, dis.opname[opcode]), _FLAG_BITS.get(dis.opname[opcode], 0))
    for opcode, kind in _KINDS.items()
}
_LOAD_METHOD, _BINARY_OP = dis.opmap.get("LOAD_METHOD"), dis.opmap["BINARY_OP"]
# A first call decodes tens of thousands, and the class's own constructor is written in Python.
_make = functools.partial(tuple.__new__, Instruction)


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[Instruction]:
    found: list[Any] = []
    high, raw, other = 0, code.co_code, Kind.OTHER
    cells = (name for name in code.co_cellvars if name not in code.co_varnames)
    variables = (*code.co_varnames, *cells, *code.co_freevars)
    tables = code.co_names, variables, code.co_consts, range(sys.maxsize)
    for offset, opcode in [(2 * k, one) for k, one in enumerate(raw[::2]) if one not in _IDLE]:
        argument, high = high | raw[offset + 1], 0
        if decoding := _DECODING.get(opcode):
            kind, table, bits = decoding
            marks_call = bool(argument & 1) if bits else opcode == _LOAD_METHOD
            value = tables[table][argument >> bits]
            found.append((kind, value, offset, opcode, argument, marks_call))
        elif opcode == dis.EXTENDED_ARG:
            high = argument << 8
        elif opcode in _PAIRS:
            for kind, number in zip(_PAIRS[opcode], divmod(argument, 16), strict=True):
                found.append((kind, variables[number], offset, opcode, number, False))
        else:
            is_item = opcode == _BINARY_OP and argument == _SUBSCRIPT
            found.append((Kind.ITEM if is_item else other, None, offset, opcode, argument, False))
    return list(map(_make, found))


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
