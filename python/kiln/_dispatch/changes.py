"""Says why a call matches none of the earlier recordings."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kiln._base import places
from kiln._base.errors import Complaint
from kiln._dispatch.variant import Variant
from kiln._programs import host

_DEEPEST, _MOST_ITEMS = 3, 64


def _describe(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    """It runs none of the user's code."""
    if type(value) in host.TENSOR_TYPES:
        yield (
            name,
            f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device}",
        )
        yield f"{name}.stride()", str(value.stride())
        yield f"{name}.requires_grad", str(value.requires_grad)
    elif type(value) in (bool, int, float, str, type(None)):
        yield (
            name,
            repr(value)[:80] if type(value) is not int or value.bit_length() < 256 else "huge",
        )
    elif type(value) in (list, tuple, dict) and depth < _DEEPEST:
        yield f"len({name})", str(len(value))
        items = value.items() if type(value) is dict else enumerate(value)
        for key, item in itertools.islice(items, _MOST_ITEMS):
            if type(key) in (int, str):
                yield from _describe(f"{name}[{key!r}]", item, depth + 1)
    else:
        yield name, f"a {type(value).__name__}"


def describe_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    named = [*((f"argument {k}", value) for k, value in enumerate(args)), *kwargs.items()]
    return dict(pair for name, value in named for pair in _describe(name, value))


def between_arguments(old: dict[str, str], new: dict[str, str]) -> Complaint:
    name = next((name for name in new | old if old.get(name) != new.get(name)), None)
    reason = "the structure or aliasing of its arguments has changed"
    if name is not None:
        reason = f"{name} was {old.get(name, 'absent')} and is {new.get(name, 'absent')}"
    return Complaint(reason, places.current_line())


def since(variants: Sequence[Variant], verb: str) -> Complaint:
    what, line = _difference(variants)
    return Complaint(f"{what} {verb}", line)


def _difference(variants: Sequence[Variant]) -> tuple[str, str]:
    """What differs for a call with the same arguments as these, and the line that reads it."""
    alike = [variant for variant in variants if variant.guards.changed_answer() is None]
    if not alike:
        name = getattr(variants[0].guards.changed_answer(), "__name__", "") if variants else ""
        if name.startswith(("get", "_get", "is_")):
            return f"what {name} returns", places.current_line()
        return "a setting of PyTorch, such as grad mode or autocast,", places.current_line()
    for variant in alike:
        if variant.guards.difference is None and (line := variant.line_of_miss()):
            return "a value that it reads from a tensor", line
    for variant in alike:
        if (path := variant.guards.difference) is not None:
            return places.spell(path), places.line_that_reads(path, variant.users_code)
    for variant in alike:
        if variant.interface.is_symbolic:
            return (
                "a size or a number whose exact value it needs",
                variant.line_of_pin or places.current_line(),
            )
    return "a tensor's .grad, history, offset or aliasing", places.current_line()
