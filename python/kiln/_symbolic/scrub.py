"""Takes the stand-ins out of what a call leaves behind, where that cannot be built anew."""

import collections
from collections.abc import Container, Mapping
from typing import Any

import torch

from kiln._guards import rules
from kiln._symbolic import numbers
from kiln._symbolic.stand_ins import with_items


class Scrubber:
    """It enters none of the objects whose ids are `known`."""

    def __init__(self, originals: Mapping[int, Any], known: Container[int]) -> None:
        self._originals, self._known = originals, known
        self._seen: set[int] = set()
        self.tensors: list[torch.Tensor] = []

    def plain(self, value: Any) -> Any:
        cls = type(value)
        if cls in numbers.TYPES:
            return value.node.hint
        if issubclass(cls, tuple):
            items = [self.plain(item) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else with_items(value, items)
        if id(value) in self._originals:
            return self._originals[id(value)]
        if id(value) not in self._known:
            self.enter(value)
        return value

    def enter(self, holder: Any) -> None:
        cls = type(holder)
        if id(holder) in self._seen:
            return
        self._seen.add(id(holder))
        if issubclass(cls, torch.Tensor):
            self.tensors.append(holder)
        if issubclass(cls, dict):
            self._replace_in(holder, dict, list(dict.items(holder)))
        for base in (list, collections.deque):
            if issubclass(cls, base):
                self._replace_in(holder, base, list(enumerate(base.__iter__(holder))))
        rule = rules.rule_for(cls)
        if rule.form == rules.CELL and hasattr(holder, "cell_contents"):
            holder.cell_contents = self.plain(holder.cell_contents)
        if rule.has_attributes and not rule.by_identity:
            self.enter(object.__getattribute__(holder, "__dict__"))

    def _replace_in(self, holder: Any, base: Any, items: list[tuple[Any, Any]]) -> None:
        for key, old in items:
            if (new := self.plain(old)) is not old:
                base.__setitem__(holder, key, new)
