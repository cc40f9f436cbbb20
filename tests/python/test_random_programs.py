import contextlib
import dataclasses

import kiln
import pytest
from harness import Counts
from random_programs.check import report, shrink, through_capture, through_dynamo
from random_programs.generate import generate


@pytest.mark.parametrize(
    ("route", "seeds"),
    [
        (through_dynamo, range(15)),
        (through_capture, range(15, 70)),
    ],
)
def test_random_programs_match_eager(machine, route, seeds):
    before = kiln.stats()
    for seed in seeds:
        with contextlib.suppress(LookupError):
            failure = report(generate(seed), machine, route)
            assert failure is None, f"seed {seed}\n{failure}"
    assert Counts.since(before).kernel_steps > len(seeds) / 2


def test_shrinking_keeps_only_the_line_at_fault():
    lines = ("v3 = v0 + 1", "v4 = v3.flip(0)", "v4.mul_(2)", "v5 = v4.sum()")
    program = dataclasses.replace(generate(0), lines=lines, results=("v5", "v3"))
    assert shrink(program, lambda p: "flip" in p.source()).lines == ("v4 = v0.flip(0)",)
