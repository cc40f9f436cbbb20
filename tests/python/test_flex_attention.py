"""flex_attention runs in Kiln's kernels, with the user's functions fused in."""

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, observe, randn, sources
from kiln._symbolic.flex_attention import attend as spelled_by_kiln
from packages import Calling
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
LENGTH = 450
FUSED = torch.compile(flex_attention, backend="eager")


def packed_window(device):
    document = torch.arange(LENGTH, device=device) // 300

    def sees(batch, head, query, key):
        return (key < query) & (query - key < 90) & (document[query] == document[key])

    return create_block_mask(sees, None, None, LENGTH, LENGTH, device)


def score_mods(device):
    slopes = torch.rand(4, device=device)
    return {
        "plain": None,
        "capped": lambda score, *_: 3 * (score / 3).tanh(),
        "sloped": lambda score, batch, head, query, key: score + slopes[head] * (key - query),
    }


def heads(key_heads=4):
    return randn(2, LENGTH, 4, 16).transpose(1, 2), *randn(2, 2, key_heads, LENGTH, 16).clone()


def check(machine, route, function, *args):
    args, compiled = machine.place(args), getattr(machine, route)(function)
    for _ in range(3):
        before, ours = kiln.stats(), compiled(*args)
    counts = Counts.since(before)
    assert (counts.compiled_runs, counts.eager_runs) == (1, 0)
    torch.testing.assert_close(ours, function(*args), rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("route", ["capture", "compile"])
@pytest.mark.parametrize("kind", ["plain", "capped", "sloped"])
def test_masks_and_scores(real_machine, route, kind):
    mask, score_mod = packed_window(real_machine.device), score_mods(real_machine.device)[kind]
    before = kiln.stats()

    def attend(query, key, value):
        return flex_attention(query * 2, key, value, score_mod, mask, enable_gqa=True).relu()

    check(real_machine, route, attend, *heads(key_heads=2))
    assert not Counts.since(before).unexpected_fallbacks(real_machine)


def test_the_function_itself_and_a_compiled_one_inside(real_machine):
    def attend(query, key, value):
        result, more = FUSED(query, key, value, block_mask=mask, return_aux=AuxRequest(lse=True))
        return result, more.lse

    mask = packed_window(real_machine.device)
    check(real_machine, "capture", flex_attention, *heads())
    check(real_machine, "capture", attend, *heads())


@pytest.mark.parametrize("kind", ["plain", "capped"])
def test_gradients(gpu, kind):
    mask, score_mod = packed_window("cuda"), score_mods("cuda")[kind]
    args = (x.detach().requires_grad_() for x in heads())
    gpu.check(lambda *args: flex_attention(*args, score_mod, mask), *args, tolerance=1e-3)


def spelled(query, key, value, mask, modify):
    """What flex_attention becomes. Unlike that, it has a backward on the emulator's device."""
    scores = modify(query.float() @ key.float().mT * 0.25)
    weights = torch.ops.aten._safe_softmax(torch.where(mask, scores, -torch.inf), -1)
    return weights.to(value.dtype) @ value


def assert_fused(machine, function, *args):
    compiled = machine.capture(function)
    for _ in range(2):
        machine.rehearse(compiled, args)
    before = kiln.stats()
    actual, expected = (observe(f, machine.place(args)) for f in (compiled, function))
    for kind in ("results", "gradients"):
        for ours, theirs in zip(actual[kind], expected[kind], strict=True):
            bound = theirs.nan_to_num(0, 0, 0).abs().max().item() / 40
            torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, equal_nan=True)
    counts = Counts.since(before)
    assert counts.compiled_runs == 1 + bool(actual["gradients"])
    assert not counts.eager_runs and not counts.fallbacks
    source = "".join(sources(machine, function, *args))
    assert "kiln_attention" in source
    return source


def half_heads(*lengths, width=32):
    return [randn(2, 2, n, width, dtype=torch.bfloat16, grad=True) for n in lengths]


@pytest.mark.parametrize("kind", ["capped", "sloped", "looked up", "divided"])
def test_a_function_of_the_scores_is_in_the_kernel(any_gpu, kind):
    rows, columns = (torch.arange(n, device=any_gpu.device) for n in (150, 203))
    table = any_gpu.place(randn(2, 353))
    modify = {
        "capped": lambda scores: 3 * (scores / 3).tanh(),
        "sloped": lambda scores: scores + table[:, :1, None] * (columns - rows[:, None]) / 9,
        "looked up": lambda scores: scores + table[:, columns - rows[:, None] + 150],
        "divided": lambda scores: scores / (1 + table[0, :203].abs()),
    }[kind]
    # The first rows see nothing, and the last blocks of keys are seen by none.
    mask = (columns < rows[:, None] - 20) & (rows[:, None] - columns < 70)
    assert_fused(any_gpu, lambda *args: spelled(*args, mask, modify), *half_heads(150, 203, 203))


def test_a_result_that_is_returned_as_the_kernel_left_it(any_gpu):
    def function(*args):
        heads = (x.transpose(1, 2) for x in args)
        return spelled(*heads, mask, torch.tanh).transpose(1, 2).contiguous()

    mask = any_gpu.place(torch.ones(70, 70).tril().bool())
    args = [randn(2, 70, 2, 16, dtype=torch.bfloat16, grad=True) for _ in range(3)]
    assert_fused(any_gpu, function, *args)


@pytest.mark.parametrize("width", [32, 128])
def test_long_rows_with_a_window_and_a_sink(hopper, width):
    rows, count = torch.arange(520, device=hopper.device), 1 if hopper.name == "emulator" else 40
    mask = (rows <= rows[:, None]) & ((rows[:, None] - rows < 200) | (rows < 4))
    args = [randn(count, 1, 520, width, dtype=torch.bfloat16, grad=True) for _ in range(3)]

    def function(*args):
        return spelled(*args, mask, lambda scores: 3 * (scores / 3).tanh())

    source = assert_fused(hopper, function, *args)
    assert "HeadPipeline" in source and "modified_by" in source


@pytest.mark.parametrize("spoilt", [None, 0, 1, 2])
def test_scores_that_are_only_scaled_need_no_function(hopper, spoilt):
    rows, count = torch.arange(520, device=hopper.device), 1 if hopper.name == "emulator" else 40
    mask = (rows < rows[:, None] - 20) & (rows[:, None] - rows < 300)
    args = [randn(count, 1, 520, 32, dtype=torch.bfloat16, grad=True) for _ in range(3)]
    if spoilt is not None:
        args[spoilt].data[0, 0, 100, 3] = torch.nan
    source = assert_fused(hopper, lambda *args: spelled(*args, mask, lambda x: x), *args)
    assert "HeadPipeline" in source and "modified_by" not in source


def test_a_scale_with_a_derivative_of_its_own_stays_a_function(hopper):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, gradient: gradient * 3)

    def function(query, key, value):
        scores = torch.where(mask, Doubled.apply(query.float() @ key.float().mT), -torch.inf)
        return torch.ops.aten._safe_softmax(scores, -1).bfloat16() @ value

    mask, count = hopper.place(torch.ones(300, 300).tril().bool()), 1 + 39 * (hopper.name == "cuda")
    args = [(randn(count, 1, 300, 16) / 2).bfloat16().requires_grad_() for _ in range(3)]
    assert_fused(hopper, function, *args)


def causal_and_capped(*args):
    blocks = [lambda batch, head, query, key: key <= query]
    return spelled_by_kiln(*args, lambda score, *_: score.tanh(), blocks, 0.25, {})[0]


def test_its_backward_is_compiled_though_python_state_changes(any_gpu):
    def function(*args):
        state["calls"] += 1
        return causal_and_capped(*args)

    state, compiled = {"calls": 0}, any_gpu.capture(function)
    args = any_gpu.place(half_heads(70, 70, 70))
    for _ in range(4):
        before = kiln.stats()
        gradients = torch.autograd.grad((compiled(*args) + compiled(*args)).sum(), args)
    counts = Counts.since(before)
    assert (counts.compiled_runs, counts.eager_runs) == (4, 0)
    expected = torch.autograd.grad(2 * causal_and_capped(*args).sum(), args)
    torch.testing.assert_close(gradients, expected, rtol=0.03, atol=0.1)


@pytest.mark.parametrize("changed", range(4))
def test_it_saves_what_eager_saves(any_gpu, changed):
    compiled, leaves = any_gpu.capture(causal_and_capped), any_gpu.place(half_heads(70, 70, 70))
    for _ in range(3):
        before = kiln.stats()
        args = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in leaves]
        gradients = torch.autograd.grad(compiled(*args).sum(), args)
    assert Counts.since(before).compiled_runs == 2
    assert [x.stride() for x in gradients] == [x.stride() for x in args]
    result = compiled(*args)
    [*args, result][changed].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("spoilt", range(3))
def test_what_the_mask_hides_still_spoils_as_in_eager(any_gpu, spoilt):
    mask = any_gpu.place((torch.arange(200) < 40).expand(2, 1, 70, -1).clone())
    args = half_heads(70, 200, 200, width=16)
    args[spoilt].data[0, 1, -1, 3] = torch.nan
    assert_fused(any_gpu, lambda *args: spelled(*args, mask, torch.tanh), *args)


def test_scores_that_are_needed_elsewhere_are_not_made_twice(any_gpu):
    def function(*args):
        kept = []
        return spelled(*args, mask, lambda scores: kept.append(scores) or scores), kept[0].sum(-1)

    mask = any_gpu.place(torch.ones(64, 64).tril().bool())
    with torch.no_grad():
        assert "modified_by" not in "".join(sources(any_gpu, function, *half_heads(64, 64, 64)))


@pytest.mark.parametrize("kind", ["plain", "capped", "sloped"])
def test_training_in_16_bits_stores_no_scores(gpu, kind):
    mask, score_mod = packed_window("cuda"), score_mods("cuda")[kind]
    args = (x.bfloat16().requires_grad_() for x in heads(key_heads=2))

    def attend(*args):
        return flex_attention(*args, score_mod, mask, enable_gqa=True)

    assert_fused(gpu, attend, *args)


@torch.no_grad()
def test_in_a_package(tmp_path):
    mask, score_mod, args = packed_window("cpu"), score_mods("cpu")["capped"], heads()
    model = Calling(lambda *args: flex_attention(*args, score_mod, mask))
    summary = kiln.export(model, args, path=tmp_path / "a.kiln", target="native")
    assert not summary.needs_libtorch
    torch.testing.assert_close(kiln.load(tmp_path / "a.kiln")(*args), model(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_that_a_mask_hides_whole(machine, dtype):
    """They come first, in the middle and last, and some rows see nothing at all."""
    sees = torch.zeros(200, 800, dtype=torch.bool)
    sees[:64, 400:410], sees[64:128, 5], sees[100, 799], sees[199, 200:] = True, True, True, True
    args = [randn(1, 2, length, 16, dtype=dtype) for length in (200, 800, 800)]
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    machine.check(F.scaled_dot_product_attention, *args, sees, route="capture", tolerance=tolerance)
