"""Programs as users write them give what eager does, under default settings."""

import tempfile
import warnings

import habits
import kiln
import pytest
import reports
import torch
from harness import Counts

CASES = habits.CASES | reports.CASES
# These run no program at the end, since they must not. Every other case must run one.
NOT_REPLAYED = set(
    []
)


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def assert_same(ours, eagers):
    assert type(ours) is type(eagers)
    if isinstance(ours, list):
        for pair in zip(ours, eagers, strict=True):
            assert_same(*pair)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-5, equal_nan=True)
    else:
        assert ours == eagers


def observe(name, compile_):
    torch.manual_seed(0)
    return [plain(seen) for seen in CASES[name](compile_)]


def with_expectation(name):
    reason = "AOTAutograd still serves sizes that keep changing"
    is_known = name.endswith("_after_hand_over")
    return pytest.param(name, marks=[pytest.mark.xfail(reason=reason, strict=True)] * is_known)


@pytest.mark.own_process
@pytest.mark.parametrize("name", list(map(with_expectation, CASES)))
def test_case(name, tmp_path):
    tempfile.tempdir = str(tmp_path)
    warnings.simplefilter("ignore")
    expected, before = observe(name, lambda function: function), kiln.stats()
    assert_same(observe(name, kiln.compile), expected)
    counts = Counts.since(before)
    assert bool(counts.compiled_runs) == (name not in NOT_REPLAYED), counts
