"""flex_attention runs in Kiln's kernels, with the user's functions fused in."""

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, randn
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
