"""What a piece of code can read, as far as its instructions show."""

import functools
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from kiln import _native
from kiln._guards.expressions import Expression


class Import(NamedTuple):
    name: str
    level: int
    has_from: bool


class Chain(NamedTuple):
    """Such as `torch.nn.functional.relu`. A module along it is read only by the next name."""

    root: str | Import  # the name of a global
    attributes: tuple[str, ...] = ()
    is_called: bool = False
    # Whether its value goes on to other code. If not, the code only calls it or probes it.
    is_passed: bool = False
    # If it is called, its first operands. If it is a mapping, the one key that is looked up.
    operands: tuple[Expression | None, ...] = ()


@dataclass
class Uses:
    chains: dict[Chain, None] = field(default_factory=dict)
    # Names of attributes. Of those and of free variables, the ones that are called, and the ones
    # whose value goes anywhere else.
    names: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)
    passed: set[str] = field(default_factory=set)
    # Each object that it reads by a computed name, and that name, if they are known on entry.
    computed: list[tuple[Expression | None, Expression | None]] = field(default_factory=list)
    # Names that it reads only from its own first parameter.
    names_of_self: set[str] = field(default_factory=set)
    matches_classes: bool = False


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    return Uses(*_native.find_uses(code, Chain, Import, Expression))
