"""Convolutions, attention and sorting in Kiln's own GPU kernels, against float64."""

import random

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, Machine, laid_out, randn
from kiln._base.options import Options
from kiln._programs.compiler import ProgramCompiler
from recorded_programs import RecordedProgram

HALVES = (torch.bfloat16, torch.float16)


def build(machine, function, args, is_for_package=True, dynamic=False):
    """Returns the compiled function, and the kinds of its kernels."""
    before = kiln.stats()
    compiler = ProgramCompiler(Options(), machine.compiler, is_for_package=is_for_package)
    compiled = RecordedProgram(compiler, function, machine.place(args), dynamic, is_inference=True)
    assert not Counts.since(before).fallbacks
    kinds = [name.split("_")[1] for name, is_kernel in compiled.program.steps() if is_kernel]
    return lambda *given: compiled(*machine.place(given))[0].cpu(), kinds


def check(machine, function, *args, calls=(), epsilon=None, **settings):
    """The error is relative to the result's largest element. `calls` make the sizes dynamic."""
    compiled, kinds = build(machine, function, args, dynamic=bool(calls), **settings)
    for given in (args, *calls):
        actual = compiled(*given)
        expected = function(*(x.double() if x.is_floating_point() else x for x in given))
        unit = epsilon or max(torch.finfo(actual.dtype).eps, 2e-6)
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            actual.double(), expected, rtol=0, atol=2 * unit * scale, equal_nan=True
        )
    return kinds


def image(*shape, dtype=torch.bfloat16):
    return randn(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(any_gpu, seed):
    draw, dtype = random.Random(seed), (*HALVES, torch.float32)[seed % 3]
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 2, 9])
    channels, features = draw.choices([1, 3, 8, 16, 19, 40], k=2)
    taps, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    padding, is_transposed = [draw.randint(0, 2) for _ in range(rank)], draw.random() < 0.25
    extra = [draw.randrange(step) if is_transposed else 0 for step in stride]
    sizes = [draw.randint(7, 7 + 30 // rank**2) for _ in range(rank)]
    weight = (groups * channels, features) if is_transposed else (groups * features, channels)
    check(
        any_gpu,
        lambda x, w, b: torch.convolution(
            x, w, b, stride, padding, dilation, is_transposed, extra, groups
        ),
        laid_out(draw, draw.randint(1, 2), groups * channels, *sizes, dtype=dtype),
        randn(*weight, *taps, dtype=dtype),
        randn(groups * features, dtype=dtype),
    )


@pytest.mark.parametrize(
    ("pixels", "channels", "features"),
    [(500, 1040, 128), (510, 8, 60), (250, 72, 64), (512, 40, 30), (100, 136, 64), (200, 48, 7)],
    ids=["128x128", "128x64", "64x64", "128x32", "32x64", "64x32"],
)
def test_what_follows_a_convolution_is_in_its_kernel(any_gpu, pixels, channels, features):
    def block(x, weight, scale, other):
        return (F.conv2d(x, weight) * scale + other).clamp(min=-1)

    x, other = image(1, channels, 1, pixels), image(1, features, 1, pixels)
    weight, scale = image(features, channels, 1, 1), image(1, features, 1, 1)
    kinds = check(any_gpu, block, x, weight, scale, other, is_for_package=False)
    assert kinds in (["product"], ["pipeline"])
    # Hopper's pipeline does not take rows that end within a chunk.
    x, weight = image(1, channels + 4, 1, pixels), image(features, channels + 4, 1, 1)
    assert check(any_gpu, block, x, weight, scale, other) == ["product"]


def test_deep_convolution_stays_with_the_library(any_gpu):
    args = image(1, 1024, 3, 3), image(8, 1024, 3, 3)
    assert any_gpu.check(F.conv2d, *args, tolerance=2e-2).fallbacks


@pytest.mark.parametrize("dynamic", [False, True])
def test_pointwise_convolutions_train_as_matrix_products(any_gpu, dynamic):
    def layers(x, first, bias, second):
        return F.conv2d(F.conv2d(x, first, bias).tanh(), second)

    shapes = (24, 16, 1, 1), (24,), (8, 24, 1, 1)
    weights = [torch.nn.Parameter(randn(*shape, dtype=torch.float16) / 4) for shape in shapes]
    calls = [(randn(n, 16, 5, 7, dtype=torch.float16, grad=True), *weights) for n in (2, 3)]
    for argument in weights:
        torch._dynamo.mark_static(argument)
    counts = any_gpu.check_calls(layers, calls, dynamic=dynamic, tolerance=2e-2)
    assert dynamic or set(counts.fallbacks) <= {"aten.mm.default"}


def test_convolution_of_colours_is_generated_in_training(any_gpu):
    args = (
        randn(2, 3, 19, 17, dtype=torch.float16),
        randn(16, 3, 7, 7, dtype=torch.float16, grad=True),
    )
    counts = any_gpu.check(lambda x, w: F.conv2d(x, w, stride=2, padding=3), *args, tolerance=2e-2)
    assert set(counts.fallbacks) == {"aten.convolution_backward.default"}


def test_convolution_uses_tf32_only_where_pytorch_may(any_gpu):
    args = image(2, 24, 6, 7, dtype=torch.float32), image(40, 24, 3, 3, dtype=torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        check(any_gpu, F.conv2d, *args, epsilon=2**-10)
        with pytest.raises(AssertionError, match="not close"):
            check(any_gpu, F.conv2d, *args)
    check(any_gpu, F.conv2d, *args)


def test_convolution_keeps_infinities_to_their_windows(any_gpu):
    x, weight = image(1, 24, 9, 9), image(16, 24, 3, 3)
    x[0, -1, -1, -1], x[0, 0, 4, 2] = torch.inf, torch.nan
    check(any_gpu, lambda x, w: F.conv2d(x, w, padding=1), x, weight)


@pytest.mark.parametrize("groups", [1, 16])
def test_convolution_at_sizes_far_from_the_first(any_gpu, groups):
    weight = image(16, 16 // groups, 3, 3)
    torch._dynamo.mark_static(weight)
    check(
        any_gpu,
        lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=groups).relu(),
        image(2, 16, 9, 11),
        weight,
        calls=[(image(3, 16, 5, 41), weight), (image(5, 16, 19, 4), weight)],
    )


@pytest.mark.parametrize("seed", range(8))
def test_depthwise_convolutions(any_gpu, seed):
    draw, dtype = random.Random(seed), (torch.bfloat16, torch.float32)[seed % 2]
    channels, taps = draw.choice([3, 8, 12, 32]), draw.choices([1, 3, 3, 5, 7], k=2)
    stride, dilation = draw.choice([1, 1, 2]), draw.choice([1, 1, 2])
    margins = [draw.randint(0, 3) for _ in range(4)]

    def block(x, weight, bias):
        return F.conv2d(F.pad(x, margins), weight, bias, stride, 1, dilation, channels).relu()

    x = image(draw.randint(1, 3), channels, draw.randint(12, 15), draw.randint(11, 22), dtype=dtype)
    weight, bias = randn(channels, 1, *taps, dtype=dtype), randn(channels, dtype=dtype)
    assert len(check(any_gpu, block, x, weight, bias, is_for_package=False)) <= 2


@pytest.mark.parametrize("taps", [4, 31])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_depthwise_convolutions_in_one_dimension(any_gpu, taps, dtype):
    def block(x, weight, bias):
        return F.silu(F.conv1d(x.mT, weight, bias, padding=taps - 1, groups=24)[..., :50]).mT

    args = (randn(*shape, dtype=dtype) for shape in ([2, 50, 24], [24, 1, taps], [24]))
    check(any_gpu, block, *args, is_for_package=False)


@pytest.mark.parametrize("seed", range(8))
def test_gradients_of_depthwise_convolutions(any_gpu, seed):
    draw, dtype = random.Random(seed), (torch.bfloat16, torch.float32)[seed % 2]
    channels, taps = draw.choice([3, 8, 32]), draw.choices([1, 3, 3, 5, 7], k=2)
    taps = [7, 7] if seed == 0 else taps
    stride, padding, dilation = 1 + seed // 4, draw.randint(0, 3), draw.choice([1, 1, 2])
    learns = seed % 4 < 2

    def block(x, weight):
        return F.conv2d(x, weight, None, stride, padding, dilation, channels)

    x = image(2, channels, draw.randint(13, 16), draw.randint(13, 22), dtype=dtype)
    weight = (randn(channels, 1, *taps, dtype=dtype) / 4).requires_grad_(learns)
    tolerance = 2**-5 if dtype == torch.bfloat16 else 1e-4
    calls = [(x.requires_grad_(), weight)]
    if is_dynamic := seed in (1, 5, 6):
        calls.append((image(3, channels, 18, 25, dtype=dtype).requires_grad_(), weight))
    counts = any_gpu.check_calls(block, calls, tolerance=tolerance, dynamic=is_dynamic)
    assert bool(counts.fallbacks) == (learns and taps[0] * taps[1] > 25)


@pytest.mark.parametrize("width", [7, 8])
def test_depthwise_convolution_added_in_place(any_gpu, width):
    def accumulate(total, x, weight):
        total += F.conv2d(x, weight, padding=1, groups=16)

    total, x = (image(2, 16, 5, width, dtype=torch.float32) for _ in range(2))
    counts = any_gpu.check(accumulate, total, x, randn(16, 1, 3, 3), tolerance=1e-5)
    assert not counts.fallbacks


def test_padding_of_a_value_from_the_same_kernel(any_gpu):
    def clipped(x):
        powers = x.softmax(1)
        return powers, F.pad(powers[:, :-3], (0, 3))

    any_gpu.check(clipped, randn(5, 16))


def attention_operands(draw, dtype, queries, keys, width, kind):
    batch, key_heads, group = draw.randint(1, 2), draw.randint(1, 2), draw.choice([1, 2])
    shapes = [(key_heads * group, queries), (key_heads, keys), (key_heads, keys)]
    args = [randn(batch, rows, count, width, dtype=dtype).transpose(1, 2) for count, rows in shapes]
    if kind in ("rows", "keys"):
        shape = (queries, keys) if kind == "rows" else (batch, 1, 1, keys)
        # Some queries see no key. For cuDNN, PyTorch would turn a boolean mask into a finite one.
        is_seen = (torch.rand(shape) < 0.7).index_fill(0, torch.tensor(0), False)
        args.append(torch.where(is_seen, 0, -torch.inf).to(dtype))

    def attend(q, k, v, mask=None):
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal")

    return attend, *args


@pytest.mark.parametrize("seed", range(8))
def test_attention_in_one_kernel(any_gpu, seed):
    draw, kind = random.Random(seed), ["causal", "none", "rows", "keys"][seed % 4]
    queries, keys = draw.choices([5, 64, 67, 150], k=2)
    width = [64, 16, 80, 128, 256, 96, 32, 64][seed]
    given = attention_operands(draw, draw.choice(HALVES), queries, keys, width, kind)
    assert "attention" in check(any_gpu, *given)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 32), (torch.bfloat16, 24)])
@pytest.mark.parametrize("kind", ["causal", "rows"])
def test_attention_as_products(any_gpu, dtype, width, kind):
    given = attention_operands(random.Random(width), dtype, 37, 50, width, kind)
    assert check(any_gpu, *given).count("product") == 2


@pytest.mark.parametrize(
    ("queries", "keys", "kind"),
    [(1, 1, "none"), (1, 300, "keys"), (4, 4, "causal"), (3, 70, "rows")],
)
def test_attention_with_few_queries(any_gpu, queries, keys, kind):
    given = attention_operands(random.Random(keys), torch.bfloat16, queries, keys, 64, kind)
    check(any_gpu, *given, is_for_package=False)


@pytest.mark.parametrize(("first", "is_dropped"), [(0, True), (1, False)])
def test_a_mask_that_hides_nothing_is_not_made(any_gpu, first, is_dropped):
    def attend(x):
        places = torch.arange(x.shape[2], device=x.device) + 0
        is_seen = (places >= first).expand(x.shape[2], -1)
        return F.scaled_dot_product_attention(x, x, x, is_seen)

    x = randn(2, 3, 40, 32, dtype=torch.bfloat16)
    assert (check(any_gpu, attend, x) == ["attention"]) == is_dropped


def test_little_attention_is_generated_outside_packages_too(any_gpu):
    given = attention_operands(random.Random(0), torch.bfloat16, 67, 64, 64, "keys")
    assert "attention" in check(any_gpu, *given, is_for_package=False)


def test_attention_of_any_length(any_gpu):
    def function(x):
        parts = x.view(*x.shape[:-1], 32).unbind(2)
        return F.scaled_dot_product_attention(*parts, is_causal=True, scale=0.3)

    first, *others = (randn(n, 4, 3, rows, 32).bfloat16() for n, rows in [(2, 9), (3, 70), (2, 2)])
    assert check(any_gpu, function, first, calls=[(x,) for x in others]) == ["attention"]


def test_attention_leaves_its_other_results_to_pytorch():
    def both(x):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)

    assert Machine("emulator").check(both, randn(2, 3, 2, 8)).fallbacks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize(("length", "count"), [(5, 5), (300, 40), (1100, 1100)])
def test_sorting_is_stable_and_puts_nan_last(any_gpu, dtype, length, count):
    def positions(x):
        if count == length:
            return torch.stack([x.sort(stable=True, descending=down)[1] for down in (False, True)])
        return torch.stack([x.topk(count, largest=down)[1] for down in (False, True)])

    x = (randn(3, length) * 4).round().to(dtype)
    if dtype.is_floating_point:
        x[1, :5] = torch.tensor([torch.nan, torch.inf, 0.0, -0.0, -torch.inf])
    compiled, kinds = build(any_gpu, positions, (x,))
    expected = [x.sort(stable=True, descending=down)[1][:, :count] for down in (False, True)]
    assert kinds.count("selection") == 2
    assert torch.equal(compiled(x), torch.stack(expected))


def test_erf_has_eagers_bits(gpu):
    x = torch.randint(-(2**31), 2**31, (1 << 22,), dtype=torch.int32).view(torch.float32)
    gpu.check(torch.erf, torch.cat([x, 2 * randn(1 << 22)]), route="capture", tolerance=0)
