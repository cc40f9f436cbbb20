"""Derives the constants in src/targets/cpu/prelude/vector_math.c.

Run `python tools/fit_polynomials.py`. Coefficients print highest power first, as Horner's rule
takes them. Needs mpmath and NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath as mp  # type: ignore[import-untyped, unused-ignore]
import numpy as np
from numpy.typing import NDArray

Real = Any  # mpmath's numbers have no type stubs.
Array = NDArray[np.float64]

SAMPLES = 2000  # Even, so that no sample lands on the removable singularity at zero.
REWEIGHTINGS = 300


@dataclass(frozen=True)
class Problem:
    """Asks for the polynomial P that minimises max |weight(x) * (P(x) - target(x))|."""

    name: str
    degree: int
    low: float
    high: float
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]


PROBLEMS = (
    Problem(
        "exp(r) = 1 + r + r^2 P(r)",
        degree=4,
        low=-0.3467,
        high=0.3467,
        target=lambda r: (mp.expm1(r) - r) / r**2,
        weight=lambda r: r**2 / mp.exp(r),
    ),
    Problem(
        "expm1(r) = r + r^2 P(r)",
        degree=5,
        low=-0.3467,
        high=0.3467,
        target=lambda r: (mp.expm1(r) - r) / r**2,
        weight=lambda r: r**2 / mp.expm1(r),
    ),
    Problem(
        "exp2(r) = 1 + r P(r)",
        degree=4,
        low=-0.5,
        high=0.5,
        target=lambda r: (2**r - 1) / r,
        weight=lambda r: r / 2**r,
    ),
    Problem(
        "log1p(f) = f + f^2 P(f)",
        degree=8,
        low=-0.293,
        high=0.4143,
        target=lambda f: (mp.log1p(f) - f) / f**2,
        weight=lambda f: f**2 / mp.log1p(f),
    ),
    Problem(
        "tanh(a) = a + a z P(z), z = a^2",
        degree=5,
        low=0,
        high=0.875**2,
        target=lambda z: (mp.tanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        weight=lambda z: z * mp.sqrt(z) / mp.tanh(mp.sqrt(z)),
    ),
    Problem(
        "erf(a) = a + a P(z), z = a^2",
        degree=6,
        low=0,
        high=1,
        target=lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        weight=lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
    ),
    Problem(
        "erf(a) = 1 - exp2(P(d)), d = a - 1",
        degree=6,
        low=0,
        high=3,
        target=lambda d: mp.log(mp.erfc(d + 1), 2),
        weight=lambda d: mp.ln2 * mp.erfc(d + 1) / mp.erf(d + 1),
    ),
    Problem(
        "atan(q) = q + q z P(z), z = q^2",
        degree=8,
        low=0,
        high=1,
        target=lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        weight=lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
    ),
    Problem(
        "asin(s) = s + s z P(z), z = s^2",
        degree=4,
        low=0,
        high=0.25,
        target=lambda z: (mp.asin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        weight=lambda z: z * mp.sqrt(z) / mp.asin(mp.sqrt(z)),
    ),
    # Past pi/4, because the quadrant of a large argument comes from a rounded product.
    Problem(
        "sin(r) = r + r z P(z), z = r^2",
        degree=2,
        low=0,
        high=0.88**2,
        target=lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
        weight=lambda z: z / mp.sinc(mp.sqrt(z)),
    ),
    Problem(
        "cos(r) = 1 + z P(z), z = r^2",
        degree=3,
        low=0,
        high=0.88**2,
        target=lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        weight=lambda z: z / mp.cos(mp.sqrt(z)),
    ),
)


def minimax(basis: Array, values: Array) -> Array:
    """Lawson's iteration: least squares that keeps stressing the samples it fits worst."""
    stress = np.ones(len(values))
    for _ in range(REWEIGHTINGS):
        scale = np.sqrt(stress)
        solution = np.linalg.lstsq(basis * scale[:, None], values * scale, rcond=None)[0]
        stress *= np.abs(basis @ solution - values)
        stress /= stress.sum()
    return np.asarray(solution, dtype=np.float64)


def fit(problem: Problem) -> tuple[list[float], float]:
    """Returns float32 coefficients, lowest power first, and the worst weighted error."""
    chebyshev_nodes = np.cos(np.pi * (np.arange(SAMPLES) + 0.5) / SAMPLES)
    points = problem.low + (problem.high - problem.low) * (chebyshev_nodes + 1) / 2
    weights = np.array([float(abs(problem.weight(mp.mpf(x)))) for x in points])
    residual = weights * np.array([float(problem.target(mp.mpf(x))) for x in points])
    basis = weights[:, None] * points[:, None] ** np.arange(problem.degree + 1)

    # Rounding one coefficient at a time lets the later ones absorb its rounding error.
    coefficients = []
    for power in range(problem.degree + 1):
        coefficient = float(np.float32(minimax(basis[:, power:], residual)[0]))
        coefficients.append(coefficient)
        residual -= coefficient * basis[:, power]
    return coefficients, float(np.abs(residual).max())


def split(value: Real, widths: tuple[int, ...]) -> list[float]:
    """Writes a value as a sum of terms with the given numbers of significant bits."""
    terms = []
    for width in widths:
        with mp.workprec(width):
            term = +value
        terms.append(float(term))
        value -= term
    return terms


def float32_literals(values: list[float]) -> str:
    return ", ".join(f"{np.float32(value)!s}f" for value in values)


def main() -> None:
    mp.mp.prec = 200
    for problem in PROBLEMS:
        coefficients, error = fit(problem)
        print(f"{problem.name}: relative error {error:.1e}")
        print(f"  {float32_literals(coefficients[::-1])}")
    print(f"ln 2: {float32_literals(split(mp.log(2), (16, 24)))}")
    print(f"1 / ln 2: {float32_literals(split(1 / mp.log(2), (24, 24)))}")
    print(f"pi / 2 in float32: {float32_literals(split(mp.pi / 2, (24, 24, 24)))}")
    print(f"pi / 2 in float64: {split(mp.pi / 2, (33, 53))}")


if __name__ == "__main__":
    main()
