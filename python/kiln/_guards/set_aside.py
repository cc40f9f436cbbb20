"""Leaves out of the guards those attributes of arguments that hold native objects.

A tokenizer's batch carries such objects beside its tensors, and most calls never look at them. A
recording must then prove that its call has not.
"""

from collections.abc import Set
from types import CodeType, FrameType
from typing import Any

from kiln import _native
from kiln._base.errors import Refusal
from kiln._guards import rules
from kiln._guards.branches import Doubts
from kiln._guards.bytecode import instructions
from kiln._guards.state import State


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        return _native.attributes_of(value)
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _holds_native_object(types: _native.Types, value: Any) -> bool:
    kinds = set(map(type, _native.Arguments(types, (value,), {}).objects))
    return any(rules.rule_for(cls) is rules.OPAQUE for cls in kinds)


def set_aside_natives(types: _native.Types, arguments: _native.Arguments) -> bool:
    """Says whether there are any. It takes the innermost attribute that leads to each."""
    if _holds_native_object(types, arguments.objects):
        owners = (x for x in arguments.objects if not rules.rule_for(type(x)).by_identity)
        for owner in reversed(list(owners)):
            for name, value in _attributes(owner).items():
                if name not in types.set_aside and _holds_native_object(types, value):
                    types.set_aside.add(name)
    return bool(types.set_aside)


class SetAside:
    """Finds out whether one call reads any of those attributes."""

    def __init__(self, state: State) -> None:
        self._state, self._doubts, self._is_read = state, Doubts(), False
        self.names = frozenset(state.types.set_aside)

    def note_code(self, code: CodeType, names: Set[str]) -> None:
        for name in self.names & names:
            offsets = (step.offset for step in instructions(code) if step.value == name)
            self._doubts.add(code, next(offsets, 0), Refusal(name))

    def follow(self, frame: FrameType) -> bool:
        """Says whether the frame's code names one, so that each of its starts matters."""
        try:
            return self._doubts.follow(frame)
        except Refusal:
            self._is_read = True
            return False

    def may_be_read(self) -> bool:
        """Call this once all the code has ended."""
        try:
            self._doubts.judge()
        except Refusal:
            return True
        reads = self._state.reads
        wholes = (x for x in self._state.survey.objects if id(x) in reads.whole_ids)
        return bool(self.names) and (
            self._is_read
            or not self.names.isdisjoint(reads.names)
            or not all(self.names.isdisjoint(_attributes(x)) for x in wholes)
        )
