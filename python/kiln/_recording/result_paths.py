"""Finds a call's differentiable tensors again in the result of another call that goes its way."""

from collections.abc import Container, Sequence
from typing import Any

import torch

from kiln._private import eager

Path = tuple[Any, ...]
# Deeper results are rare, and would only make a second derivative run in eager.
_DEEPEST = 6


def _members(value: Any) -> dict[Any, Any]:
    """It runs none of the user's code."""
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        return {"base": eager.base_of(value)}
    if issubclass(cls, dict):
        return {key: item for key, item in dict.items(value) if type(key) in (int, str)}
    if issubclass(cls, list | tuple):
        return dict(enumerate((list if issubclass(cls, list) else tuple).__iter__(value)))
    has_attributes = cls.__dictoffset__ and not callable(value)
    return object.__getattribute__(value, "__dict__") if has_attributes else {}


def paths_to(tensors: Sequence[Any], result: Any, known: Container[int]) -> list[Path | None]:
    """It does not look into the `known` objects, which are from before the call."""
    found: dict[int, Path] = {}
    level: list[tuple[Path, Any]] = [((), result)]
    for _ in range(_DEEPEST):
        found |= {id(value): path for path, value in level}
        if all(id(tensor) in found for tensor in tensors):
            break
        level = [
            ((*path, key), item)
            for path, value in level
            for key, item in _members(value).items()
            if id(item) not in found and id(item) not in known
        ]
    return [found.get(id(tensor)) for tensor in tensors]


def follow(result: Any, path: Path) -> Any:
    for key in path:
        result = _members(result)[key]
    return result
