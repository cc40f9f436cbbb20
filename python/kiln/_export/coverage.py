"""Makes variants until they serve all of the inputs' ranges."""

import math
from collections.abc import Callable

from kiln._base.environment import log
from kiln._export.builds import Builds, pytorch_ops
from kiln._export.sizes import Point, Size, Sizes
from kiln._export.variant import CannotServe, ModelFails, Variant

_MOST_VARIANTS = 64
# A model is run on inputs of up to so many elements, or so many times its example's.
_FEW_ELEMENTS, _MOST_GROWTH = 1 << 16, 64


class _Coverage:
    def __init__(self, sizes: Sizes, make: Callable[[Point], Variant], builds: Builds) -> None:
        self._sizes, self._make, self._builds = sizes, make, builds
        self.variants: list[Variant] = []

    def add(self, point: Point) -> None:
        sizes = self._sizes
        own, usual = (sum(map(math.prod, sizes.shapes_at(x))) for x in (point, sizes.general_point))
        try:
            if own > max(_FEW_ELEMENTS, _MOST_GROWTH * usual):
                raise CannotServe(
                    "it does something else than at smaller sizes. Declare a lower max, or give an "
                    "example of about that size"
                )
            variant = self._make(point)
            if not sizes.is_admitted(point, variant.domain):
                raise CannotServe("its program does not hold")
        except CannotServe as failure:
            if self.variants:
                failure.args = (f"at {sizes.spell(point)}, {failure}",)
            raise
        self.variants.append(variant)

    def fill(self, most: int) -> None:
        while (point := self._sizes.find_uncovered([x.domain for x in self.variants])) is not None:
            if len(self.variants) == most:
                line = next((x.line_of_pin for x in self.variants if x.line_of_pin), "")
                cause = f"it needs a size's exact value ({line})" if line else "it has many cases"
                raise CannotServe(
                    f"{cause}, and {most} programs do not cover {self._sizes.spell(point)}. "
                    "Declare narrower ranges"
                )
            self.add(point)
        for variant in self.variants:
            self._builds.compile(variant)

    def extend_down(self, size: Size) -> None:
        """To 1 or to 0, unless the model takes no such size."""
        count, ops = len(self.variants), pytorch_ops(self.variants)
        size.least -= 1
        try:
            self.fill(_MOST_VARIANTS)
            if not size.least and (more := pytorch_ops(self.variants) - ops):
                raise CannotServe(f"it would need libtorch for {', '.join(sorted(more))}")
        except CannotServe as failure:
            is_owed = size.least and size.is_promised and not isinstance(failure, ModelFails)
            if is_owed or size.example == size.least:
                raise
            size.least += 1
            del self.variants[count:]
            log.info("%s starts at %d, since %s", size.name, size.least, failure)


def cover(
    sizes: Sizes, make: Callable[[Point], Variant], builds: Builds, most_general: int
) -> list[Variant]:
    """Leaves in `sizes` the ranges that are served. The first variant is the example's.

    Sizes 0 and 1 broadcast, and so get variants of their own, beyond the `most_general`.
    """
    coverage, declared = _Coverage(sizes, make, builds), [size.least for size in sizes.all]
    for size in sizes.all:
        size.least = min(max(size.least, 2), size.most)
    coverage.add(sizes.general_point)
    sizes.narrow_to(coverage.variants[0].domain)
    coverage.fill(most_general)
    for small in (1, 0):
        for size, least in zip(sizes.all, declared, strict=True):
            if size.name and least <= small == size.least - 1:
                coverage.extend_down(size)
    return coverage.variants
