"""Describes the result of a package once, from what each of its variants gives."""

import functools
from collections.abc import Sequence

from kiln import _native
from kiln._base.errors import KilnError
from kiln._export.sizes import UNBOUNDED, Size, Sizes, is_symbol, substitute
from kiln._export.variant import Variant
from kiln._loading import elements, structure


class Results:
    """It adds a size to `sizes` for each dimension that does not follow from the inputs'."""

    def __init__(self, variants: Sequence[Variant], sizes: Sizes) -> None:
        self._variants, self._sizes = variants, sizes
        self._agreed = functools.cache(self._find_agreed)
        first = variants[0]
        for variant in variants:
            types = [[(x.dtype, x.device) for x, _ in own.outputs] for own in (first, variant)]
            if variant.result != first.result or types[0] != types[1]:
                raise KilnError(
                    f"the model gives another kind of result at {sizes.spell(variant.point)} than "
                    f"at {sizes.spell(first.point)}, and a package has only one"
                )
        self.node = self._with_numbers(first.result)
        names = list(structure.names(self.node))
        dims = [self._dims_of(k) for k in range(len(names))]
        self.ports = [
            (
                name,
                *elements.type_and_device(name, output.example),
                [text or sizes.add(Size("", 0, UNBOUNDED, 0, False)) for text in own],
            )
            for name, output, own in zip(names, first.outputs, dims, strict=True)
        ]

    def _dims_of(self, position: int) -> list[str | None]:
        shapes = [variant.outputs[position].sizes for variant in self._variants]
        if len(set(map(len, shapes))) > 1:
            return [None] * max(map(len, shapes))
        return [self._agreed(texts) for texts in zip(*shapes, strict=True)]

    def _with_numbers(self, node: structure.Node) -> structure.Node:
        if "items" in node:
            return node | {"items": list(map(self._with_numbers, node["items"]))}
        if "number" not in node:
            return node
        text = self._agreed(tuple(variant.numbers[node["number"]] for variant in self._variants))
        if text is None:
            raise KilnError(
                "the result holds a number that does not follow from the inputs' sizes. A package "
                "gives it as a tensor."
            )
        return (
            {"number": text} if "s" in text else {"constant": _native.evaluate_sizes([text], [])[0]}
        )

    def _find_agreed(self, own_texts: tuple[str | None, ...]) -> str | None:
        """Gives an expression over the package's sizes that agrees with each variant's own."""
        texts = []
        for variant, own in zip(self._variants, own_texts, strict=True):
            pairs = zip(variant.input_sizes, self._sizes.flat_dims, strict=True)
            text = own and substitute(own, {name: dim for name, dim in pairs if is_symbol(name)})
            if text is None:
                return None
            texts.append(text)
        return next(
            (x for x in texts if all(map(self._agrees, self._variants, texts, [x] * len(texts)))),
            None,
        )

    def _agrees(self, variant: Variant, own: str, other: str) -> bool:
        if own == other:
            return True
        nearby = (
            [
                size if size < 2 else size * factor + step * k
                for k, size in enumerate(variant.point, 1)
            ]
            for factor in (1, 2, 64)
            for step in (0, 1, -1)
        )
        served = (point for point in nearby if self._sizes.is_admitted(point, variant.domain))
        return all(len(set(_native.evaluate_sizes([own, other], point))) == 1 for point in served)
