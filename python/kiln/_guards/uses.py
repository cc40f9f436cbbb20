"""What a piece of code can read, as far as its instructions show."""

import functools
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from kiln._guards.bytecode import NULL_COMES_FIRST, Kind, instructions, is_merge
from kiln._guards.expressions import Expression, operands_after

# Native methods that reach an attribute by a computed name, and whose call raises no event.
_BY_COMPUTED_NAME = frozenset(("__getattribute__", "__setattr__", "__delattr__"))
_PROBES = ("getattr", "hasattr")
_SAY_NOTHING = (Kind.OTHER, Kind.CONSTANT, Kind.CALL, Kind.WRITE_VARIABLE)
_LINKS = (Kind.ATTRIBUTE, Kind.WRITE_ATTRIBUTE)
_ROOTS = (Kind.GLOBAL, Kind.VARIABLE)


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


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.uses, self._code, self._steps = Uses(), code, instructions(code)
        written = {step.value for step in self._steps if step.kind is Kind.WRITE_VARIABLE}
        count = code.co_argcount + code.co_kwonlyargcount
        self._fixed = {*code.co_varnames[:count], *code.co_freevars} - written
        self._self = Expression(Kind.VARIABLE, code.co_varnames[0]) if code.co_argcount else None
        self._imported: dict[str, list[Chain]] = {}
        self._names_of_others: set[str] = set()

    def read(self) -> Uses:
        steps, uses = self._steps, self.uses
        telling = [(k, step) for k, step in enumerate(steps) if step.kind not in _SAY_NOTHING]
        for k, step in telling:
            if step.kind is Kind.IMPORT:
                self._read_import(k)
        for k, step in telling:
            kind = step.kind
            if kind is Kind.GLOBAL or (kind is Kind.VARIABLE and step.value in self._imported):
                self._read_chain(k)
            elif kind is Kind.ATTRIBUTE or kind is Kind.OF_SUPER:
                self._read_attribute(k)
            elif kind is Kind.VARIABLE and step.value in self._code.co_freevars:
                (uses.called if self._is_callee(k) else uses.passed).add(step.value)
            elif kind is Kind.WRITE_ATTRIBUTE:
                uses.names.add(step.value)
            elif kind is Kind.WRITE_GLOBAL:
                uses.chains[Chain(step.value)] = None
            elif kind is Kind.MATCH_CLASS:
                uses.matches_classes = True
                uses.names.update(steps[k - 1].value)
                uses.passed.update(steps[k - 1].value)
        uses.names_of_self -= self._names_of_others
        return uses

    def _read_import(self, k: int) -> None:
        steps = self._steps
        level, names = steps[k - 2].value, steps[k - 1].value
        chain = Chain(Import(steps[k].value, level, names is not None))
        self.uses.chains[chain] = None
        own = chain
        for step in steps[k + 1 :]:
            if step.kind is Kind.IMPORT_FROM:
                own = chain._replace(attributes=(*(() if names else own.attributes), step.value))
                self.uses.chains[own] = None
            elif step.kind in (Kind.WRITE_VARIABLE, Kind.WRITE_GLOBAL):
                self._imported.setdefault(step.value, []).append(own)
                if step.kind is Kind.WRITE_GLOBAL or step.value in self._code.co_cellvars:
                    self.uses.chains[own._replace(is_passed=True)] = None
                if not names or own.attributes[-1:] == names[-1:]:
                    return
            elif step.kind is not Kind.OTHER:
                self.uses.chains[own._replace(is_passed=True)] = None
                return

    def _start_of(self, k: int) -> int:
        while self._steps[k].kind is Kind.ATTRIBUTE:
            k -= 1
        return k

    def _is_callee(self, end: int) -> bool:
        steps = self._steps
        last, after = steps[end], steps[end + 1].kind
        if after in _LINKS:
            return False
        if not NULL_COMES_FIRST:
            return last.marks_call or after is Kind.NULL
        start = self._start_of(end)
        is_announced = steps[start].marks_call or steps[start - 1].kind is Kind.NULL
        is_method_before = steps[start + 1].marks_call and start + 1 < end
        return last.marks_call or (
            is_announced and steps[start].kind in _ROOTS and not is_method_before
        )

    def _key_of(self, start: int, end: int) -> Expression | None:
        """The one key that a mapping is asked for, as in `m[key]`, `m.get(key)` and `key in m`."""
        steps, key = self._steps, None
        after = steps[end + 1]
        if after.kind is Kind.CONTAINS:
            key = self._expression(start - 1)
        elif after.kind is Kind.ATTRIBUTE and after.value == "get" and self._is_callee(end + 1):
            key = (*operands_after(self._code, end + 1)[1], None)[0]
        elif after.kind in (*_ROOTS, Kind.CONSTANT):
            last = end + 1
            while steps[last + 1].kind is Kind.ATTRIBUTE:
                last += 1
            key = self._expression(last) if steps[last + 1].kind is Kind.ITEM else None
        return self._known_on_entry(key)

    def _expression(self, end: int) -> Expression | None:
        start = self._start_of(end)
        root = self._steps[start]
        # A jump may arrive between a value and what follows it, as in `(a or b).c`.
        if root.kind not in (*_ROOTS, Kind.CONSTANT) or is_merge(self._code, start, end + 1):
            return None
        names = tuple(step.value for step in self._steps[start + 1 : end + 1])
        return Expression(root.kind, root.value, names)

    def _known_on_entry(self, expression: Expression | None) -> Expression | None:
        if expression is None or not all(isinstance(step, str) for step in expression.steps):
            return None
        is_fixed = expression.kind is not Kind.VARIABLE or expression.root in self._fixed
        return expression if is_fixed else None

    def _read_chain(self, start: int) -> None:
        steps, end = self._steps, start
        while steps[end + 1].kind in _LINKS and not (end > start and steps[end].marks_call):
            end += 1
            if steps[end].kind is Kind.WRITE_ATTRIBUTE:
                break
        first, before = steps[start], steps[start - 1]
        names = tuple(step.value for step in steps[start + 1 : end + 1])
        is_called = steps[end].kind is not Kind.WRITE_ATTRIBUTE and self._is_callee(end)
        is_probed = before.kind is Kind.GLOBAL and before.value in _PROBES and before.marks_call
        is_passed = not (is_called or is_probed or steps[end].kind is Kind.WRITE_ATTRIBUTE)
        operands: tuple[Expression | None, ...] = ()
        if "modules" in names[:1]:
            operands = (self._key_of(start, start + 1),)
        elif is_called and steps[end].value in ("attrgetter", "methodcaller"):
            operands = tuple(map(self._known_on_entry, operands_after(self._code, end)[1])) or (
                None,
            )
        for root in (
            self._imported[first.value] if first.kind is Kind.VARIABLE else [Chain(first.value)]
        ):
            whole = Chain(root.root, root.attributes + names, is_called, is_passed, operands)
            self.uses.chains[whole] = None

    def _read_attribute(self, k: int) -> None:
        uses, step, before = self.uses, self._steps[k], self._steps[k - 1]
        name = step.value
        uses.names.add(name)
        (uses.called if self._is_callee(k) else uses.passed).add(name)
        is_of_self = before.kind is Kind.VARIABLE and self._self and before.value == self._self.root
        (uses.names_of_self if is_of_self else self._names_of_others).add(name)
        if name == "__dict__":
            self._open(self._expression(k - 1), self._key_of(self._start_of(k), k))
        elif name in _BY_COMPUTED_NAME:
            self._read_computed_access(k)

    def _read_computed_access(self, k: int) -> None:
        steps = self._steps
        operands = list(operands_after(self._code, k)[1])
        is_of_super = steps[k].kind is Kind.OF_SUPER or (
            steps[k - 1].kind is Kind.CALL and "super" in (steps[k - 2].value, steps[k - 4].value)
        )
        owner = self._self if is_of_super else self._expression(k - 1)
        own_count = 2 if steps[k].value == "__setattr__" else 1
        if len(operands) == own_count + 1:  # It is a class's, and is given the object.
            owner = operands.pop(0)
        elif len(operands) != own_count and not is_of_super:
            owner, operands = None, []
        self._open(owner, operands[0] if operands else None)

    def _open(self, owner: Expression | None, name: Expression | None) -> None:
        if name and name.kind is Kind.CONSTANT and not name.steps and isinstance(name.root, str):
            self.uses.names.add(name.root)
            self.uses.passed.add(name.root)
        elif (
            pair := (self._known_on_entry(owner), self._known_on_entry(name))
        ) not in self.uses.computed:
            self.uses.computed.append(pair)


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    return _Reader(code).read()
