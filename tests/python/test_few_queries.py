"""A GPU's attention with few queries, as in decoding, against float64."""

import random

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, randn
from kiln._base.options import Options
from kiln._programs.compiler import ProgramCompiler
from recorded_programs import RecordedProgram

pytestmark = pytest.mark.usefixtures("_without_gradients")


@pytest.fixture
def _without_gradients():
    with torch.no_grad():
        yield


def attend(q, k, v, mask=None, is_causal=False):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)


def operands(keys, batch=1, queries=1, key_heads=1, group=2, width=64, dtype=torch.bfloat16):
    query = randn(batch, queries, key_heads * group, width, dtype=dtype).transpose(1, 2)
    return [query, *(randn(batch, key_heads, keys, width, dtype=dtype) for _ in range(2))]


def assert_right(actual, function, args):
    expected = function(*(x.double() for x in args))
    limit = torch.finfo(actual.dtype).eps * expected.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=limit, equal_nan=True)


def kernels_for(machine, function, args):
    """Checks the result too."""
    before, given = kiln.stats(), machine.place(args)
    compiler = ProgramCompiler(Options(), machine.compiler)
    compiled = RecordedProgram(compiler, function, given, False, is_inference=True)
    assert_right(compiled(*given)[0], function, args)
    assert not Counts.since(before).fallbacks
    return [name.split("_")[1] for name, _ in compiled.program.steps()]


@pytest.mark.parametrize("seed", range(12))
def test_any_heads_and_masks(any_gpu, seed):
    draw, kind = random.Random(seed), ["none", "causal", "rows", "keys"][seed % 4]
    batch, queries, keys = draw.randint(1, 2), draw.randint(1, 4), draw.choice([17, 70, 333, 700])
    width, dtype = [64, 16, 80, 128, 256, 96][seed % 6], draw.choice([torch.bfloat16, torch.half])
    args = operands(keys, batch, queries, draw.randint(1, 2), draw.choice([1, 3, 7]), width, dtype)
    if kind in ("rows", "keys"):
        shape = (queries, keys) if kind == "rows" else (batch, 1, 1, keys)
        args.append(torch.where(torch.rand(shape) < 0.7, randn(*shape), -torch.inf).to(dtype))

    def function(*given):
        return attend(*given, is_causal=kind == "causal")

    assert "attention" in kernels_for(any_gpu, function, args)


@pytest.mark.parametrize(("keys", "kinds"), [(100, ["attention"]), (900, ["attention", "join"])])
def test_only_a_long_context_is_cut_into_parts(any_gpu, keys, kinds):
    assert kernels_for(any_gpu, attend, operands(keys)) == kinds


def test_masks_that_hide_whole_parts_or_all(any_gpu):
    mask = torch.zeros(4, 900, dtype=torch.bfloat16)
    mask[0] = mask[1, :-1] = mask[2, 3:] = -torch.inf
    # Each key then has the same weight, though the parts have different numbers of them.
    mask[3] = torch.finfo(mask.dtype).min
    assert "join" in kernels_for(any_gpu, attend, [*operands(900, queries=4), mask])


def test_nan_and_infinity_stay_where_they_are_in_eager(any_gpu):
    query, key, value = operands(701, key_heads=3)
    key[0, 0, 650, 5], value[0, 1, -1, 7], value[0, 2, 0, 9] = torch.nan, torch.inf, torch.nan
    assert "join" in kernels_for(any_gpu, attend, [query, key, value])


def test_one_program_serves_a_growing_cache(any_gpu):
    def step(query, keys, values, new):
        return attend(query, torch.cat([keys, new], 2), torch.cat([values, -new], 2))

    compiled = any_gpu.capture(step)
    for number, length in enumerate((20, 21, 22, 31, 2, 64, 5000)):
        if number == 3:
            before = kiln.stats()
        args = [*operands(length, width=128), randn(1, 1, 1, 128, dtype=torch.bfloat16)]
        actual = compiled(*any_gpu.place(args))
        if number >= 3:
            assert_right(actual, step, args)
    counts = Counts.since(before)
    assert (counts.compiled_runs, counts.programs, counts.eager_runs) == (4, 0, 0)
