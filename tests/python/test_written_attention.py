"""Attention that a model spells out in products and a softmax becomes Hopper's kernel."""

import kiln
import pytest
import torch
from harness import Counts, observe, randn

HEADS, QUERIES, KEYS, WIDTH = 2, 150, 200, 16


def scores_of(query, key):
    return query @ key.mT


def added_mask(query, key, value, mask):
    scores = scores_of(query, key) * 0.25 + mask
    return scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ value


def filled_mask(query, key, value, mask):
    return (scores_of(query, key) / 4).masked_fill(mask != 0, -torch.inf).softmax(-1) @ value


def finite_filler(query, key, value, mask):
    return scores_of(query / 4, key).masked_fill(mask != 0, -1e4).softmax(-1) @ value


def capped(query, key, value, mask):
    return (torch.tanh(scores_of(query, key) / 16) * 4 + mask).softmax(-1) @ value


def no_mask(query, key, value, _mask):
    weights = (torch.einsum("bhqd,bhkd->bhqk", query, key) * 0.25).softmax(-1)
    return torch.einsum("bhqk,bhkd->bhqd", weights, value)


def in_three_dimensions(query, key, value, mask):
    query, key, value = (x.flatten(0, 1) for x in (query, key, value))
    return torch.bmm((torch.bmm(query * 0.25, key.mT) + mask).softmax(-1), value)


def with_an_addend(query, key, value, mask):
    query, key, value = (x.flatten(0, 1) for x in (query, key, value))
    return torch.bmm(torch.baddbmm(mask, query, key.mT, alpha=0.25).softmax(-1), value)


def operands(machine, dtype, filler, keys=KEYS):
    samples = 1 if machine.name == "emulator" else 40
    heads = [randn(samples, rows, HEADS, WIDTH, dtype=dtype) for rows in (QUERIES, keys, keys)]
    mask = torch.full((QUERIES, keys), filler).triu(30).to(dtype)
    return *(x.transpose(1, 2).requires_grad_() for x in heads), mask


def check(machine, function, args, is_fused=True):
    compiled = machine.capture(function)
    for _ in range(2):
        machine.rehearse(compiled, args)
    before = kiln.stats()
    actual, expected = (observe(own, machine.place(args)) for own in (compiled, function))
    counts = Counts.since(before)
    assert counts.compiled_runs and not counts.eager_runs, counts
    for kind in ("results", "gradients"):
        for ours, theirs in zip(actual[kind], expected[kind], strict=True):
            bound = 4 * torch.finfo(ours.dtype).eps * theirs.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, equal_nan=True)
    report = kiln.explain(compiled)(*machine.place(args))
    source = "".join(report.programs[0].sources.values())
    assert ("HeadPipeline" in source) == is_fused
    return source


@pytest.mark.parametrize(
    ("function", "needs_a_function"),
    [
        (added_mask, False),
        (filled_mask, False),
        (no_mask, False),
        (in_three_dimensions, False),
        (finite_filler, True),
        (capped, True),
        (with_an_addend, True),
    ],
    ids=lambda own: getattr(own, "__name__", ""),
)
def test_forms(hopper, function, needs_a_function):
    source = check(hopper, function, operands(hopper, torch.bfloat16, -torch.inf))
    assert ("Unmodified" not in source) == needs_a_function


@pytest.mark.parametrize(
    ("function", "dtype", "filler"),
    [
        (added_mask, torch.bfloat16, -torch.inf),
        (added_mask, torch.bfloat16, torch.finfo(torch.bfloat16).min),
        (added_mask, torch.bfloat16, -1e4),
        (added_mask, torch.float16, torch.finfo(torch.float16).min),
        (filled_mask, torch.bfloat16, 1.0),
        (finite_filler, torch.float16, 1.0),
    ],
    ids=lambda own: getattr(own, "__name__", str(own)),
)
def test_a_query_that_sees_no_key(hopper, function, dtype, filler):
    """Eager gives NaN, or else equal weights, since the filler swallows the scores."""
    args = operands(hopper, dtype, filler)
    args[3][7] = filler
    check(hopper, function, args)


def test_a_long_mask_hides_whole_tiles(hopper):
    args = operands(hopper, torch.bfloat16, torch.finfo(torch.bfloat16).min, keys=1100)
    args[3][140] = args[3].min()
    assert "kHasCells = 1" in check(hopper, added_mask, args)


def test_a_learnt_bias(hopper):
    *heads, mask = operands(hopper, torch.bfloat16, 0.0)
    check(hopper, added_mask, (*heads, randn(HEADS, *mask.shape).bfloat16().requires_grad_()))


def test_weights_that_are_returned_are_stored(hopper):
    def attend(query, key, value, mask):
        weights = (scores_of(query, key) * 0.25 + mask).softmax(-1)
        return weights @ value, weights

    check(hopper, attend, operands(hopper, torch.bfloat16, -torch.inf), is_fused=False)


def test_a_softmax_over_the_queries_is_no_attention(hopper):
    def attend(query, key, value, _mask):
        return (scores_of(query, key) * 0.25).softmax(-2) @ value

    check(hopper, attend, operands(hopper, torch.bfloat16, 0.0), is_fused=False)
