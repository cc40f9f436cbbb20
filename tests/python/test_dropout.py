"""On a GPU, dropout, uniform numbers and coin flips are fused, and are still eager's."""

import math
from concurrent.futures import ThreadPoolExecutor

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import THREADS, Counts, Machine, randn
from kiln._programs import compiler, host


def philox(key, counter):
    """Philox4x32-10, with the key and counter as integers."""
    a, b, c, d = (counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96))
    for step in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        keys = (
            (key + step * 0x9E3779B9) & 0xFFFFFFFF,
            ((key >> 32) + step * 0xBB67AE85) & 0xFFFFFFFF,
        )
        a, b, c, d = (
            second >> 32 ^ b ^ keys[0],
            second & 0xFFFFFFFF,
            first >> 32 ^ d ^ keys[1],
            first & 0xFFFFFFFF,
        )
    return a, b, c, d


def test_reference_generator_gives_the_published_words():
    assert philox(0, 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


@pytest.mark.parametrize(
    ("count", "dtype", "width"),
    [(5000, torch.float32, 4), (9000, torch.bfloat16, 8), (2501, torch.float32, 1)],
)
def test_emulated_dropout_follows_the_documented_layout(monkeypatch, count, dtype, width):
    seed, offset, threads, reserved = 2**63 + 12345, 2**34 + 8, 512, []
    monkeypatch.setattr(compiler, "_resident_threads", lambda: {-1: threads})
    monkeypatch.setattr(host, "draw", lambda _, amount: reserved.append(amount) or (seed, offset))
    _, mask = Machine("emulator").warmed(lambda x: torch.native_dropout(x, 0.25, True))(
        randn(count, dtype=dtype)
    )

    def is_kept(i):
        position = i // (width * threads) * width + i % width
        word = philox(seed, (i // width % threads) << 64 | offset // 4 + position // 4)[
            position % 4
        ]
        return (word + 0.5) / 2**32 < 0.75

    assert mask.tolist() == [is_kept(i) for i in range(count)]
    assert reserved == [4 * math.ceil(count / (4 * threads))]


def fraction(seed, offset, threads, i):
    turn = i // threads
    word = philox(seed, (i % threads) << 64 | offset // 4 + turn // 4)[turn % 4]
    return (word + 0.5) / 2**32


@pytest.mark.parametrize(
    ("draw", "transform"),
    [
        (lambda x: torch.rand(x.shape), lambda u: u),
        (lambda x: torch.rand_like(x.T).T, lambda u: u),
        (lambda x: x.clone().T.uniform_(-2, 3).T, lambda u: 5 * u - 2),
        (lambda x: x.new_empty(x.shape).bernoulli_(0.3), lambda u: (u < 0.3).float()),
    ],
)
def test_emulated_draws_follow_the_order_in_memory(monkeypatch, draw, transform):
    seed, offset, threads, reserved = 99, 2**34 + 8, 512, []
    monkeypatch.setattr(compiler, "_resident_threads", lambda: {-1: threads})
    monkeypatch.setattr(host, "draw", lambda _, amount: reserved.append(amount) or (seed, offset))
    before, drawn = kiln.stats(), Machine("emulator").warmed(draw)(randn(50, 51))
    fractions = torch.tensor([fraction(seed, offset, threads, i) for i in range(50 * 51)])
    torch.testing.assert_close(drawn, transform(fractions).view(50, 51))
    assert reserved == [8] and not Counts.since(before).fallbacks


def noisy(x):
    kept = x.new_empty(x.shape[0], 1).bernoulli_(0.8).div_(0.8)
    return x * kept, torch.rand_like(x), torch.empty_like(x).uniform_(-0.1, 0.7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(7, 3), (1501, 1023)], ids=str)
def test_other_draws_are_eagers(gpu, shape, dtype):
    x = randn(*shape, dtype=dtype)
    for laid_out in (x, x.T):
        gpu.check(noisy, laid_out, route="capture", tolerance=0)


def dropped(x):
    return F.dropout(x * 2, 0.3).relu() + F.dropout(x, 0.6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_is_fused_and_eagers(gpu, dtype):
    for shape in [
        (7,),
        (6,),
        (12,),
        (64, 48),
        (1500, 2048),
        (1501, 1023),
        (1502, 1023),
        (1500, 1023),
    ]:
        torch.compiler.reset()
        gpu.check(dropped, randn(*shape, dtype=dtype), kernels=1, tolerance=0)
    gpu.check(dropped, randn(40, 24, dtype=dtype).t().requires_grad_())


def test_dropout_with_dynamic_sizes(gpu):
    calls = [(randn(rows, 9, dtype=torch.bfloat16),) for rows in (400_000, 400_001, 3, 6, 12, 16)]
    assert gpu.check_calls(dropped, calls, dynamic=True, tolerance=0).programs == 1


def test_each_replay_draws_afresh(gpu):
    def network(x):
        return F.dropout(F.dropout(x, 0.5) @ x, 0.1)

    before, x, runs = kiln.stats(), randn(64, 64).cuda(), []
    for function in (gpu.compile(network), network):
        torch.manual_seed(5)
        runs.append([function(x) for _ in range(8)] + [torch.rand(3, device="cuda")])
    torch.testing.assert_close(*runs)
    assert Counts.since(before).graph_replays == 6


@pytest.mark.parametrize("route", ["compile", "capture"])
def test_draws_inside_the_users_capture(gpu, route):
    compiled, x = getattr(gpu, route)(dropped), torch.ones(1000, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(result, dropped(x))


def test_threads_never_draw_the_same_mask(gpu):
    def mask(x):
        return F.dropout(x, 0.5)

    def draw_many(function):
        return torch.stack([function(x) for _ in range(calls)])

    calls, x, generator = 3000, torch.ones(128, device="cuda"), torch.cuda.default_generators[0]
    compiled = gpu.capture(mask)
    compiled(x)
    before, start = kiln.stats(), generator.get_offset()
    functions = [compiled, compiled, mask, mask]
    with ThreadPoolExecutor(THREADS) as pool:
        masks = torch.cat(list(pool.map(draw_many, functions)))
    assert len(masks.unique(dim=0)) == len(masks)
    assert generator.get_offset() - start == 4 * len(masks)
    assert Counts.since(before).compiled_runs == 2 * calls


def test_no_reservation_is_lost_beside_eagers(gpu):
    """Eager draws without the interpreter's lock, and this meets it far more often than a model."""
    x, generator = torch.ones(1, device="cuda"), torch.cuda.default_generators[0]
    start, offsets = generator.get_offset(), []
    with ThreadPoolExecutor(1) as pool:
        eagers = pool.submit(lambda: [x.uniform_() for _ in range(300)])
        while not eagers.done():
            offsets.append(host.draw(0, 4)[1])
    assert len(set(offsets)) == len(offsets)
    assert generator.get_offset() - start == 4 * (len(offsets) + len(eagers.result()))
