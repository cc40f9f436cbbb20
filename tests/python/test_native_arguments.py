"""An argument may carry native objects, for as long as the call leaves them alone."""

import itertools

import kiln
import pytest
import torch
from harness import Counts, randn
from sequences import SIZES, check


class Batch:
    def __init__(self, values, start):
        self.values, self.counters = values, [itertools.count(start) for _ in values]

    def __getitem__(self, key):
        if isinstance(key, str):
            return self.values
        return self.counters[key]


def calls_of(function):
    def program(compile_):
        compiled = compile_(function)
        for size in SIZES:
            yield compiled(Batch(randn(size, 3), size))

    return program


@pytest.mark.parametrize("read", [lambda batch: batch.values, lambda batch: batch["values"]])
def test_a_call_that_does_not_read_them_is_replayed(read):
    counts = check(calls_of(lambda batch: read(batch).tanh()), kiln.compile(fullgraph=True))
    assert (counts.eager_runs, counts.compiled_runs) == (2, len(SIZES) - 2)


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: batch.counters[0],
        lambda batch: batch[0],
        lambda batch: [batch["values"], batch[0], batch["values"]][1],
        lambda batch: getattr(batch, "counters".lower())[0],
        lambda batch: list(vars(batch).values())[1][0],
    ],
)
def test_a_call_that_reads_them_is_not(read):
    counts = check(calls_of(lambda batch: batch.values[0] * next(read(batch))))
    assert counts.compiled_runs == 0 and counts.not_replayed


def test_a_call_that_begins_to_read_them_later():
    def function(batch):
        if len(batch.values) < 12:
            return batch.values * 2
        return batch.values * next(batch[0])

    assert check(calls_of(function)).compiled_runs == 1


def test_a_tensor_beside_them_is_still_guarded():
    def program(compile_):
        compiled = compile_(lambda batch: batch["values"] + 1)
        for dtype in (torch.float32, torch.float32, torch.int64, torch.int64):
            yield compiled(Batch(torch.ones(2, dtype=dtype), 0))

    assert check(program, kiln.compile(fullgraph=True)).compiled_runs == 2


def test_a_walk_over_classes_reads_them_and_not_their_objects():
    class Base:
        pass

    class Settings(Base):
        def has(self, name):
            found = False
            for cls in type(self).__mro__:
                lower = name.lower()
                found |= lower in cls.__dict__
            return found

    settings, x = Settings(), torch.ones(3)
    settings.unread = iter([1])
    before = kiln.stats()
    compiled = kiln.compile(lambda x: x * (2 if settings.has("DOUBLES") else 1), fullgraph=True)
    assert [compiled(x)[0] for _ in range(2)] == [1, 1]
    Base.doubles = True
    assert [compiled(x)[0] for _ in range(2)] == [2, 2]
    assert Counts.since(before).compiled_runs == 2
