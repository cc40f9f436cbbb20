"""Kiln sorts by itself, and equal values end where eager puts them."""

import kiln
import pytest
import torch
from harness import Counts, Machine
from packages import Calling
from torch.export import Dim


def with_ties(shape, dtype=torch.float32):
    x = torch.randint(-6, 7, shape).float()
    if dtype.is_floating_point:
        x = torch.where(x.abs() == 6, x * torch.inf, torch.where(x == 5, torch.nan, x))
        x = torch.where(x == 4, -0.0, x)
    return (x > 0 if dtype == torch.bool else x).to(dtype)


def ranks(x):
    return (
        x.sort(),
        x.sort(0, descending=True),
        x.sort(stable=True, descending=True),
        x.flatten().argsort(),
        x.topk(2),
        x.topk(2, 0, largest=False),
        x.topk(x.size(1) // 2),
        x.topk(x.size(1) // 2, largest=False, sorted=False),
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8], ids=str
)
def test_ties_are_eagers(dtype):
    compiled, before = kiln.compile(ranks, fullgraph=True, dynamic=True), kiln.stats()
    # These cross the lengths at which eager takes another algorithm.
    shapes = [(3, 9), (5, 12), (20, 127), (2, 128), (130, 300), (2, 16383), (2, 16384)]
    for shape in shapes:
        x = with_ties(shape, dtype)
        assert_same(compiled(x), ranks(x))
    counts = Counts.since(before)
    assert counts.compiled_runs >= len(shapes) - 2 and not counts.fallbacks, counts


SHORT_ROWS = [(2, 4), (7, 32), (33, 40), (5, 64), (3, 200), (300, 9), (2, 1024)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("shape", SHORT_ROWS, ids=str)
def test_ties_are_eagers_on_a_gpu(gpu, shape, dtype):
    def short_ranks(x):
        count = min(x.size(1), 30)
        return x.topk(count), x.topk(1), x.topk(2, 0, largest=False), x[:, :32].sort(), ranks(x)[-1]

    def long_ranks(x):
        return *ranks(x)[:3], x.topk(x.size(1) // 2)

    x = with_ties(shape, dtype)
    gpu.check(short_ranks, x, route="capture", tolerance=0)
    compiled, x = gpu.capture(long_ranks), x.cuda()
    for _ in range(2):
        assert_same(compiled(x), long_ranks(x))


@pytest.mark.parametrize("shape", SHORT_ROWS[:5], ids=str)
def test_distinct_values_on_the_emulator(shape):
    x = torch.randperm(shape[0] * shape[1]).view(shape)
    Machine("emulator").check(lambda x: ranks(x)[:3] + ranks(x)[4:7], x, route="capture")


def test_a_gpu_chooses_between_zeros_by_their_sign():
    compiled, x = Machine("emulator").capture(torch.topk), torch.tensor([0.0, -0.0, 1.0, 0.0])
    for _ in range(2):
        positions = compiled(x, 1, largest=False).indices
    assert positions.tolist() == [1]


def test_a_long_row_of_booleans():
    compiled, x = kiln.compile(torch.argsort, fullgraph=True), with_ties((40000,), torch.bool)
    before = kiln.stats()
    for _ in range(2):
        assert_same(compiled(x), x.argsort())
    assert Counts.since(before).compiled_runs and not Counts.since(before).fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_a_package_has_eagers_ties(tmp_path, dtype):
    path, shapes = tmp_path / "a.kiln", [({0: Dim("rows", min=2), 1: Dim("length", min=4)},)]
    example = with_ties((3, 9), dtype)
    summary = kiln.export(
        Calling(ranks), example, path=path, dynamic_shapes=shapes, target="native"
    )
    assert not summary.needs_libtorch
    for shape in [(2, 4), (20, 127), (130, 300)]:
        x = with_ties(shape, dtype)
        assert_same(kiln.load(path)(x), ranks(x))
