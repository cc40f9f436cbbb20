"""Random programs agree with eager, however they read state and however that is edited."""

import random
import sys

import kiln
import pytest
import torch
from harness import Counts
from state_programs import World

PROGRAMS_PER_SEED = 25


def ends_compiled(seed):
    ours, eagers = (World(random.Random(seed)) for _ in range(2))
    compiled, x = kiln.compile(ours.function, dynamic=False), torch.ones(2)
    for step in range(6):
        for _ in range(2):
            before = kiln.stats()
            actual, expected = ours.call(compiled, x), eagers.call(eagers.function, x)
            assert actual[1] == expected[1], "\n".join([f"seed {seed}", *ours.log])
            assert actual[0].equal(expected[0])
        for world in (ours, eagers):
            world.edit(random.Random(f"{seed} {step}"))
    counts = Counts.since(before)
    return counts.compiled_runs == 1 and not counts.eager_runs


@pytest.mark.filterwarnings("ignore:kiln.compile cannot replay")
@pytest.mark.parametrize(
    "block", [*range(4), *(pytest.param(k, marks=pytest.mark.long) for k in range(4, 40))]
)
def test_programs_agree_with_eager(block, monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", None)
    seeds = range(block * PROGRAMS_PER_SEED, (block + 1) * PROGRAMS_PER_SEED)
    assert sum(map(ends_compiled, seeds)) >= PROGRAMS_PER_SEED // 2
