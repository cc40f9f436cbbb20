"""Writes docs/operators.md from the lowerings that the extension has."""

import itertools
from pathlib import Path

from kiln import _native

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"

INTRODUCTION = """# Operators

`python tools/list_operators.py` writes this page.

These {count} overloads have lowerings. Any other op is handed to PyTorch, and counted in
`kiln.stats()["fallbacks"]`. So are ops on sparse or quantized tensors, those on
complex ones but for the sums and products of complex64, and the uses that a lowering declines: a
float64 product, finding a mask's positions, random numbers on a CPU, a GPU's sorting of long
rows or of many floats, [some 8-bit products](generation.md#quantized-weights), bags of unequal
length in inference, and a GPU's larger grouped products and
[larger convolutions and attention](architecture.md#products-on-a-gpu).
`KILN_LOG=info` gives the reason for each.

| Op | Overloads |
|---|---|
"""


def render() -> str:
    names = sorted(name.removeprefix("aten.").rsplit(".", 1) for name in _native.lowered_ops())
    rows = (
        f"| `{op}` | {', '.join(overload for _, overload in group)} |\n"
        for op, group in itertools.groupby(names, key=lambda name: name[0])
    )
    return INTRODUCTION.format(count=len(names)) + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render())
