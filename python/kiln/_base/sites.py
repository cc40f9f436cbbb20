"""Leads from a program's steps back to the user's code."""

import linecache
from collections.abc import Sequence
from typing import NamedTuple

from kiln import _native
from kiln._base.places import Place

_MOST_IN_AN_ERROR = 3


class Site(NamedTuple):
    """One ATen call."""

    op: str
    operands: str
    place: Place
    refusal: str  # why it was not lowered, if it was not


class SiteTable:
    """The calls that one importer saw. `number` counts a function's importers."""

    def __init__(self, number: int, sites: _native.Sites) -> None:
        self.number = number
        self.places: list[Place] = []
        self._sites = sites

    def __len__(self) -> int:
        return len(self._sites)

    def __getitem__(self, site: int) -> Site:
        op, operands, place, refusal = self._sites[site]
        return Site(op, operands, self.places[place] if place >= 0 else Place(), refusal)

    def locate(self, sites: Sequence[int], message: str) -> str:
        """The end of an error's message. A kernel's check starts its own with the op's name."""
        every = [self[site] for site in sites]
        lines = []
        for op, operands, place, _ in [s for s in every if message.startswith(s.op)] or every:
            code = linecache.getline(place.file, place.line).strip()
            lines.append(f"  in {op}({operands}) at {place}" + f"\n    {code}" * bool(code))
        text = "\n".join(list(dict.fromkeys(lines))[:_MOST_IN_AN_ERROR])
        return text.encode(errors="backslashreplace").decode()
