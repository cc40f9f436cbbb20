"""Holds a compiled call to eager, and finds the first op that goes wrong."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kiln._base.journal import Journal
from kiln._base.sites import SiteTable
from kiln._inspection.inspected import Inspected
from kiln._inspection.referee import Referee, Shaker
from kiln._inspection.rehearsal import Rehearsal, Tensors, under

# Kiln may be this many times as far from float64 as rounding explains. Long sums of 16-bit floats
# add no error of their own, so those get less room.
_FACTOR, _FACTOR_OF_16_BITS = 10, 3
# Or it may be twice as far as eager gets in one of these runs, which are each shaken by half that
# factor. For a smooth function that is no more room.
_SHAKEN_RUNS = 8
_MOST_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Comparison:
    """An error is the norm of the difference from float64's tensor, over that tensor's norm."""

    name: str
    eager_error: float
    kiln_error: float
    agrees: bool


@dataclasses.dataclass(frozen=True)
class Culprit:
    kernel: str
    op: str
    operands: str
    file: str
    line: int
    module: str


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """True if Kiln compiled something, and all of it agrees."""

    programs: int
    comparisons: list[Comparison]
    is_repeatable: bool = True  # in eager
    culprit: Culprit | None = None

    def __bool__(self) -> bool:
        return bool(self.programs and self.comparisons) and all(c.agrees for c in self.comparisons)

    def __repr__(self) -> str:
        if not self.is_repeatable:
            return "Nothing was verified: two eager calls from the same state give other results."
        if not self.comparisons:
            return "Nothing was verified: the call neither gives nor writes a tensor."
        if not self.programs:
            return "Nothing was compiled, so nothing was verified. kiln.explain says why."
        count, wrong = len(self.comparisons), [one for one in self.comparisons if not one.agrees]
        lines = [f"Kiln and eager disagree on {len(wrong)} of {count} tensors."]
        if not wrong:
            lines = [f"Kiln and eager agree on all {count} tensors. The largest error:"]
        worst = sorted(self.comparisons, key=lambda one: one.kiln_error)[-1:]
        lines += [
            f"  {one.name}: {one.kiln_error:.1e} from float64, where eager is {one.eager_error:.1e}"
            for one in wrong[:_MOST_SHOWN] or worst
        ]
        if first := self.culprit:
            lines.append(f"The first op that diverges is {first.op}({first.operands})")
            lines.append(
                f"  at {first.file}:{first.line}" + f" in {first.module}" * bool(first.module)
            )
            lines.append(f"  in the kernel {first.kernel}")
        elif wrong:
            lines.append(
                "No kernel is the cause: they also disagree with every op but views left to "
                "PyTorch. The function may read state that the guards cannot see."
            )
        return "\n".join(lines)


def _factor(dtype: torch.dtype) -> int:
    return _FACTOR_OF_16_BITS if dtype.itemsize <= 2 else _FACTOR


def _error(actual: torch.Tensor, precise: torch.Tensor, is_finite: torch.Tensor) -> float:
    kind = torch.complex128 if actual.is_complex() else torch.float64
    wanted = precise[is_finite].to(kind)
    scale = wanted.abs().max().item() if wanted.numel() else 0
    difference = ((actual[is_finite].to(kind) - wanted) / (scale or 1)).norm().item()
    return float(difference / ((wanted / scale).norm().item() if scale else 1))


@dataclasses.dataclass(frozen=True)
class _Expectation:
    eager: torch.Tensor
    precise: torch.Tensor
    jittered: torch.Tensor
    shaken_error: float = dataclasses.field(default=0, kw_only=True)

    def allowing_for(self, shaken: torch.Tensor | None) -> "_Expectation":
        if shaken is None or shaken.shape != self.eager.shape:
            return self
        is_finite = self.eager.isfinite() & self.precise.isfinite() & shaken.isfinite()
        error = _error(shaken, self.precise, is_finite)
        return dataclasses.replace(self, shaken_error=max(self.shaken_error, error))

    def compare(self, name: str, ours: torch.Tensor | None) -> Comparison:
        if ours is None or (ours.shape, ours.dtype) != (self.eager.shape, self.eager.dtype):
            return Comparison(name, 0, math.inf, False)
        is_finite = self.eager.isfinite() & self.precise.isfinite() & self.jittered.isfinite()
        is_same = (ours == self.eager) | (ours.isnan() & self.eager.isnan())
        error, eager_error, spread = (
            _error(x, self.precise, is_finite) for x in (ours, self.eager, self.jittered)
        )
        if is_same.all() or not (ours.is_floating_point() or ours.is_complex()):
            return Comparison(name, eager_error, error, bool(is_same.all()))
        if not (is_same | is_finite).all() or math.isnan(error):
            return Comparison(name, eager_error, math.inf, False)
        explained = max(eager_error, spread, torch.finfo(ours.dtype).eps)
        allowed = max(_factor(ours.dtype) * explained, 2 * self.shaken_error)
        return Comparison(name, eager_error, error, error <= allowed)


def _is_repeated(first: Tensors, second: Tensors) -> bool:
    """Roughly, since some of eager's kernels add in any order."""

    def is_close(a: torch.Tensor, b: torch.Tensor) -> bool:
        eps = torch.finfo(a.dtype).eps if a.is_floating_point() or a.is_complex() else 0
        return a.shape == b.shape and _error(b, a, a.isfinite()) <= math.sqrt(eps)

    return first.keys() == second.keys() and all(is_close(x, second[k]) for k, x in first.items())


def _expectations(rehearsal: Rehearsal, original: Any) -> dict[str, _Expectation] | None:
    runs = [rehearsal.run(original)]
    if not _is_repeated(runs[0], rehearsal.run(original)):
        return None
    for jitters in (False, True):
        with under(referee := Referee(jitters)):
            runs.append(rehearsal.run(original, referee.read))
    return {name: _Expectation(*(run[name] for run in runs)) for name in runs[0]}


def _shaken_run(rehearsal: Rehearsal, original: Any, seed: int) -> Tensors:
    """Nothing if the call fails then, as one that checks its own values may."""
    with contextlib.suppress(Exception), under(Shaker(lambda dtype: _factor(dtype) / 2, seed)):
        return rehearsal.run(original)
    return {}


def _lowered_sites(journal: Journal) -> dict[tuple[int, int], Culprit]:
    """In the order of the user's code."""
    kernels: dict[SiteTable, dict[int, str]] = {}
    for program, site_table in list(journal.programs.items()):
        for (name, _), (sites, *_) in zip(program.steps(), program.notes(), strict=True):
            for site in sites:
                kernels.setdefault(site_table, {}).setdefault(site, name)
    found = {}
    for site_table, names in kernels.items():
        kernel = names[max(names)]
        for site in reversed(range(len(site_table))):
            # An op that became a constant is in no step of its own, but most likely in the next.
            kernel, (op, operands, place, refusal) = names.get(site, kernel), site_table[site]
            if not refusal:
                found[site_table.number, site] = Culprit(kernel, op, operands, *place[:3])
    return dict(sorted(found.items()))


class Verifier:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._inspected = Inspected(function, options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Verdict:
        rehearsal = Rehearsal(self._inspected.original, args, kwargs)
        expected = _expectations(rehearsal, self._inspected.original)
        if expected is None:
            return Verdict(0, [], is_repeatable=False)

        def compare(ours: Tensors) -> list[Comparison]:
            return [wanted.compare(name, ours.get(name)) for name, wanted in expected.items()]

        def goes_wrong(first_unlowered: tuple[int, int]) -> bool:
            probe, its_journal = self._inspected.compiled_afresh()
            its_journal.first_unlowered = first_unlowered
            return not all(one.agrees for one in compare(rehearsal.settle(probe)))

        compiled, journal = self._inspected.compiled_afresh()
        ours = rehearsal.settle(compiled)
        comparisons = compare(ours)
        for seed in range(_SHAKEN_RUNS):
            if all(one.agrees for one in comparisons):
                break
            shaken = _shaken_run(rehearsal, self._inspected.original, seed)
            expected |= {name: one.allowing_for(shaken.get(name)) for name, one in expected.items()}
            comparisons = compare(ours)
        verdict, sites = Verdict(len(journal.programs), comparisons), _lowered_sites(journal)
        if verdict or not sites or goes_wrong((0, 0)):
            return verdict
        # The last that is lowered when they first disagree.
        order = list(sites)
        first = bisect.bisect_left(order[1:], True, key=goes_wrong)
        return dataclasses.replace(verdict, culprit=sites[order[first]])
