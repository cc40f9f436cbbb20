"""The sizes that a package's inputs may have. Expressions are text, with s0 for the first size."""

import array
import dataclasses
import re
from collections.abc import Mapping, Sequence

from kiln import _native

UNBOUNDED = 2**63 - 1
# An example of size 0 or 1 would show only a special case, so the general one is seen at this.
_GENERAL_SIZE = 4
_SYMBOL = re.compile(r"\bs\d+")

# It has a value for each size.
Point = list[int]


@dataclasses.dataclass
class Size:
    name: str
    least: int
    most: int
    example: int
    # A named Dim's range is a promise. Any other's is narrowed to what the model allows.
    is_promised: bool


def substitute(text: str, values: Mapping[str, str]) -> str | None:
    """Gives None if it has a symbol that `values` lacks."""
    if not values.keys() >= set(_SYMBOL.findall(text)):
        return None
    return values.get(text) or _SYMBOL.sub(lambda symbol: f"({values[symbol[0]]})", text)


def is_symbol(text: str) -> bool:
    return bool(_SYMBOL.fullmatch(text))


@dataclasses.dataclass
class Sizes:
    all: list[Size] = dataclasses.field(default_factory=list)
    # For each input, an expression for each dimension.
    dims: list[list[str]] = dataclasses.field(default_factory=list)

    def add(self, size: Size) -> str:
        self.all.append(size)
        return f"s{len(self.all) - 1}"

    @property
    def flat_dims(self) -> list[str]:
        return [text for own in self.dims for text in own]

    @property
    def general_point(self) -> Point:
        return [
            x.example if x.example > 1 else min(max(_GENERAL_SIZE, x.least), x.most)
            for x in self.all
        ]

    def shapes_at(self, point: Point) -> list[list[int]]:
        return [_native.evaluate_sizes(own, point) for own in self.dims]

    def limits(self) -> list[int | None]:
        """For each of the flat dimensions, the most that it can be."""
        largest = 2**31 - 1
        found = _native.evaluate_sizes(self.flat_dims, [min(x.most, largest) for x in self.all])
        return [limit if 0 <= limit < largest // 2 else None for limit in found]

    def is_admitted(self, point: Point, domain: _native.Domain) -> bool:
        given = array.array("q", _native.evaluate_sizes(self.flat_dims, point))
        return domain.admit(given.tobytes()) is not None

    def find_uncovered(
        self, domains: Sequence[_native.Domain], promises_all: bool = False
    ) -> Point | None:
        examples = zip(self.all, self.general_point, strict=True)
        ranges = [(x.least, x.most, own, promises_all or x.is_promised) for x, own in examples]
        return _native.find_uncovered(ranges, self.flat_dims, list(domains))

    def spell(self, point: Point) -> str:
        pairs = zip(self.all, point, strict=True)
        return " and ".join(f"{size.name}={value}" for size, value in pairs if size.name)

    def narrow_to(self, domain: _native.Domain) -> None:
        """Has the sizes that are not promised keep to the domain's equalities and bounds."""
        conditions = sorted(domain.linear_conditions(), key=lambda own: not own[0])
        for is_equality, positions, constant in conditions:
            flat = self.flat_dims
            terms = [(flat[position], factor) for position, factor in positions]
            for text, factor in reversed(terms):
                if not is_symbol(text) or (size := self.all[int(text[1:])]).is_promised:
                    continue
                rest = [f"{-factor * own}*({other})" for other, own in terms if other != text]
                value = " + ".join([*rest, str(-factor * constant)])
                is_alone = len(rest) == len(terms) - 1 and text not in _SYMBOL.findall(value)
                if is_equality and abs(factor) == 1 and is_alone:
                    self._eliminate(text, _native.simplify_size(value, len(self.all)))
                    break
                if len(terms) == 1 and not is_equality and factor > 0:
                    size.least = max(size.least, -(constant // factor))
                elif len(terms) == 1 and not is_equality:
                    size.most = min(size.most, constant // -factor)

    def _eliminate(self, symbol: str, value: str) -> None:
        values = {f"s{k}": f"s{k}" for k in range(len(self.all))} | {symbol: value}
        self.dims = [[substitute(text, values) or text for text in own] for own in self.dims]
        self.all[int(symbol[1:])] = Size("", 2, 2, 2, is_promised=False)
