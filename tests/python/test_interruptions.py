"""An interrupt, an error or a profiler in the midst of a call leaves things as eager would."""

import cProfile
import gc
import pstats
import random
import signal
import sys
import time

import kiln
import pytest
import torch
from harness import Counts, Machine, randn
from torch import nn


def surroundings():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        gc.isenabled(),
        dict(vars(torch.Tensor)),
        sys.getprofile(),
        torch._C._is_multithreading_enabled(),
        torch._C._get_graph_executor_optimize(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        [sys.monitoring.get_events(4)] if sys.version_info >= (3, 12) else [],
    )


@pytest.mark.own_process
@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.long)])
def test_interrupts_at_random_moments_leave_nothing_behind(count):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.GRU(8, 2)), randn(4, 8)
    expected = torch.autograd.grad(model(x)[0].sum(), model[0].weight)

    def steps(compiled):
        return [torch.autograd.grad(compiled(x)[0].sum(), model[0].weight) for _ in range(3)][-1]

    steps(kiln.compile(model))
    start = time.perf_counter()
    steps(kiln.compile(model))
    seconds, before, interrupted = time.perf_counter() - start, surroundings(), 0
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for moment in random.Random(0).choices(range(1, 1000), k=count):
        compiled = kiln.compile(model)
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds * moment / 1000)
            steps(compiled)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupted += 1
        assert surroundings() == before
        steps(compiled)
        counted = kiln.stats()
        torch.testing.assert_close(steps(compiled), expected)
        assert Counts.since(counted).compiled_runs == 6
    assert interrupted > count / 10


def marked(x):
    return x.sin()


def test_recording_leaves_pytorchs_profiler_running(tmp_path):
    compiled = kiln.compile(lambda x: x + 1, fullgraph=True)
    with torch.profiler.profile(with_stack=True) as profile:
        for _ in range(2):
            compiled(randn(2))
        marked(randn(2))
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert ': marked"' in (tmp_path / "trace.json").read_text()


def test_recording_leaves_cprofile_running():
    compiled, before = kiln.compile(lambda x: marked(x), fullgraph=True), kiln.stats()
    with cProfile.Profile() as profile:
        for _ in range(2):
            compiled(randn(2))
        marked(randn(2))
    assert pstats.Stats(profile).get_stats_profile().func_profiles["marked"].ncalls == "2"
    assert Counts.since(before).compiled_runs == 1


def looks_up_between_writes(first, second, rows):
    first.mul_(2)
    picked = first[rows]
    second.add_(1)
    return picked


def adds_then_fails(first, second, rows):
    first.index_add_(0, rows[:1] * 0, second[:1])
    return first[rows]


def stores_then_fails(first, second, rows):
    picked = second[rows]
    first[rows[:1] * 0] = 5.0
    return picked


@pytest.mark.parametrize("route", ["capture", "compile"])
@pytest.mark.parametrize("function", [looks_up_between_writes, adds_then_fails, stores_then_fails])
def test_an_error_leaves_the_arguments_as_eager_does(function, route):
    compiled, before = getattr(Machine("cpu"), route)(function), kiln.stats()
    ours, eagers = ([torch.ones(40), torch.ones(40)] for _ in range(2))
    for row in (1, 2, 99, 3):
        for own, tensors in ((compiled, ours), (function, eagers)):
            try:
                own(*tensors, torch.tensor([0, row]))
            except IndexError:
                assert row == 99
        torch.testing.assert_close(ours, eagers)
    assert Counts.since(before).compiled_runs == 2


def test_a_custom_op_runs_once_in_a_call_that_fails():
    calls = []

    @torch.library.custom_op("interruptions::count", mutates_args=["total"])
    def count(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        calls.append(total.add_(1).item())
        if x.sum() < 0:
            raise ValueError("negative")
        return x * 2

    def function(x, total, rows):
        try:
            return count(x, total)[rows]
        except (IndexError, ValueError):
            return x[:1] * 0

    compiled, total, before = kiln.compile(function, fullgraph=True), torch.tensor(0), kiln.stats()
    cases = [(1.0, 0), (1.0, 1), (1.0, 9), (-1.0, 0), (1.0, 0)]
    results = [compiled(torch.full((2,), x), total, torch.tensor([k])).item() for x, k in cases]
    assert results == [2, 2, 0, 0, 2] and calls == [1, 2, 3, 4, 5] and total == 5
    assert Counts.since(before).compiled_runs == 2
