"""Holds a sequence of calls, with the state that they leave, to eager's."""

import collections
import math
import warnings

import kiln
import torch
from harness import Counts

SIZES = (5, 7, 9, 12, 6, 20, 11, 8, 13, 33)


def frozen(value):
    """A copy of it as it is now, which must hold nothing but plain tensors and numbers."""
    if isinstance(value, torch.Tensor):
        assert all(type(size) is int for size in value.shape)
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [type(value).__name__, *map(frozen, value)]
    assert isinstance(value, type) or type(value) in (int, float, bool, str, set, type(None))
    return set(value) if type(value) is set else value


def assert_same(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    elif isinstance(expected, float):
        assert math.isclose(actual, expected, rel_tol=1e-3, abs_tol=1e-5)
    else:
        assert actual == expected


def check(program, compile_=kiln.compile):
    """`program` takes what compiles, and yields what it observes. Gives what Kiln counted."""

    def observe(own):
        torch.manual_seed(0)
        return [frozen(value) for value in program(own)]

    expected, before = observe(lambda function: function), kiln.stats()
    with warnings.catch_warnings(action="ignore"):
        assert_same(observe(compile_), expected)
    return Counts.since(before)
