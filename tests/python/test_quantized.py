"""Products over packed weights, which are decoded as they are multiplied."""

import copy
import operator
import random

import kiln
import pytest
import quantized
import torch
import torch.nn.functional as F
from harness import Counts, Machine, observe, randn
from kiln._private import core
from quantized import FORMATS, Awq, Gptq, Halves, Int8, NormalFloat, Packed, Tiled

CPU = Machine("cpu")
each_format = pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.__name__)


def assert_near(actual, exact):
    """Within a few roundings of the largest element."""
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-5) * exact.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=0, atol=tolerance)


def check(layer, *inputs, machine=CPU, **options):
    placed = layer if machine.device == "cpu" else copy.deepcopy(layer).to(machine.device)
    compiled, weight = machine.capture(placed, **options), layer.weight().double()
    observe(compiled, machine.place(inputs[:1]))
    before = kiln.stats()
    for x in inputs:
        exact = x.detach().double().requires_grad_(x.requires_grad)
        actual = observe(compiled, machine.place([x]))
        expected = observe(lambda y: y @ weight.t(), [exact])
        assert_near(actual["results"][0], expected["results"][0])
        for ours, theirs in zip(actual["gradients"], expected["gradients"], strict=True):
            torch.testing.assert_close(
                ours.cpu().double(), theirs, rtol=0, atol=theirs.abs().max() / 32
            )
    counts = Counts.since(before)
    assert counts.compiled_runs >= len(inputs) and not counts.fallbacks, counts
    return compiled


def stores_weights(compiled, x):
    """Only a product, or a kernel for the few zero points, may read packed values."""
    report = kiln.explain(compiled)(x)
    names = [name for program in report.programs for name in program.sources]
    return sum(not name.startswith(("kiln_product", "kiln_stream")) for name in names)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_row(kind, dtype):
    layer, x = kind(1024, 384, dtype, 64), randn(1, 1024, dtype=dtype)
    assert stores_weights(check(layer, x), x) == (2 if kind is Gptq else 0)


@each_format
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (19, torch.float16)], ids=str)
def test_a_gpu_streams_the_weights(any_gpu, kind, rows, dtype):
    layer, x = kind(2368, 104, dtype, 64), randn(rows, 2368, dtype=dtype)
    compiled = check(layer, x, machine=any_gpu)
    [names] = [own.sources for own in kiln.explain(compiled)(any_gpu.place(x)).programs]
    assert any(name.startswith("kiln_stream") for name in names)
    assert stores_weights(compiled, any_gpu.place(x)) <= (2 if kind is Gptq else 0)


@pytest.mark.parametrize(
    ("kind", "group"), [(Halves, 32), *((kind, 64) for kind in FORMATS if kind not in (Gptq, Awq))]
)
def test_hopper_decodes_the_weights_for_a_whole_prompt(hopper, kind, group):
    layer = kind(704, 200, torch.bfloat16, group)
    inputs = [randn(n, 704, dtype=torch.bfloat16) for n in (300, 48, 129)]
    compiled = check(layer, *inputs, machine=hopper, dynamic=True)
    [[name]] = [own.sources for own in kiln.explain(compiled)(hopper.place(inputs[0])).programs]
    assert name.startswith("kiln_pipeline")


def test_short_and_long_prompts_have_kernels_of_their_own(hopper):
    layer = Int8(128, 128, torch.bfloat16, 1).to(hopper.device)
    compiled = hopper.capture(layer, dynamic=True)
    for rows in (20, 600, 100, 7, 200, 900):
        x = hopper.place(randn(rows, 128, dtype=torch.bfloat16))
        assert_near(compiled(x), x.cpu().double() @ layer.weight().cpu().double().t())
    programs = kiln.explain(compiled)(x).programs
    short, long, middle = ({name.split("_")[1] for name in own.sources} for own in programs)
    assert (short, middle) == ({"stream"}, {"pipeline"})
    assert long - short - middle, "a kernel of its own should store the weights"


def test_hopper_decodes_a_last_step_that_is_not_whole(hopper):
    layer, x = Halves(160, 72, torch.float16, 32), randn(64, 160, dtype=torch.float16)
    compiled = check(layer, x, machine=hopper)
    [[name]] = [own.sources for own in kiln.explain(compiled)(hopper.place(x)).programs]
    assert name.startswith("kiln_pipeline")


@pytest.mark.parametrize("kind", [Int8, Halves, Awq])
def test_any_number_of_rows_on_a_gpu(any_gpu, kind):
    inputs = (randn(n, 256, dtype=torch.bfloat16, grad=True) for n in (5, 3, 8, 9, 70))
    check(kind(256, 64, torch.bfloat16, 32), *inputs, machine=any_gpu, dynamic=True)


@pytest.mark.parametrize(("kind", "inputs", "group"), [(Int8, 203, 1), (Halves, 96, 6)])
def test_sizes_that_fill_no_chunk_on_a_gpu(any_gpu, kind, inputs, group):
    layer = kind(inputs, 37, torch.bfloat16, group)
    check(layer, randn(3, inputs, dtype=torch.bfloat16), machine=any_gpu)


def test_products_of_one_input_share_a_launch(any_gpu):
    layers = [Halves(256, n, torch.bfloat16, 32).to(any_gpu.device) for n in (64, 16, 16)]
    x = randn(2, 256, dtype=torch.bfloat16)
    any_gpu.check(lambda x: [f(x) for f in layers], x, route="capture", kernels=1, tolerance=0.03)


@each_format
def test_any_number_of_rows_and_their_gradient(kind):
    layer = kind(1664, 256, torch.bfloat16, 32)
    check(
        layer,
        *(randn(n, 1664, dtype=torch.bfloat16, grad=True) for n in (70, 3, 8, 9, 200)),
        dynamic=True,
    )


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "group", "rows", "dtype"),
    [
        (Int8, 4203, 37, 1, 1, torch.bfloat16),
        (Int8, 4240, 37, 1, 5, torch.bfloat16),
        (Int8, 4240, 37, 1, 2, torch.float32),
        (Int8, 48, 5, 1, 100, torch.float16),
        (Halves, 4352, 45, 256, 1, torch.float16),
        (Halves, 4160, 45, 32, 2, torch.float32),
        (Halves, 96, 50, 6, 20, torch.bfloat16),
        (NormalFloat, 96, 70, 64, 3, torch.bfloat16),
        (Gptq, 64, 40, 16, 1, torch.float16),
        (Awq, 66, 1152, 3, 1, torch.float32),
        (Awq, 99, 128, 33, 60, torch.bfloat16),
    ],
)
def test_sizes_that_fill_no_vector_or_block(kind, inputs, outputs, group, rows, dtype):
    check(kind(inputs, outputs, dtype, group), randn(rows, inputs, dtype=dtype))


INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
OPERATORS = "add sub mul and_ or_ xor lshift rshift floordiv mod"


def random_step(draw):
    number, dtype = draw.choice([1, 2, 3, 4, 7, 8, 15, 16, 33, 127]), draw.choice(INTEGERS)
    op = getattr(operator, draw.choice(OPERATORS.split()))
    return draw.choice(
        [
            lambda x, codes: op(x, number),
            lambda x, codes: op(x, number) & 15,
            lambda x, codes: x.to(dtype),
            lambda x, codes: torch.where(x > number, x - 16, ~x),
            lambda x, codes: (x ^ codes).clamp(max=number),
            lambda x, codes: (x >> (codes & number)) - (x << (codes & 3)),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_arithmetic_on_codes_is_exact(machine, seed):
    def weights(codes, steps):
        x = codes
        for step in steps:
            x = step(x, codes)
        return x.to(rounding).to(dtype) * 0.5

    draw = random.Random(seed)
    rounding = draw.choice([torch.float32, torch.bfloat16])
    dtype = torch.float32 if machine.name == "cpu" else torch.bfloat16
    chains = [[random_step(draw) for _ in range(draw.randint(1, 4))] for _ in range(12)]
    types = INTEGERS[: 3 if machine.name == "cpu" else 2]
    sources = machine.place(
        [quantized.codes(40, 64, dtype=draw.choice(types)).data for _ in chains]
    )

    def products(x):
        return [F.linear(x, weights(*given)) for given in zip(sources, chains, strict=True)]

    kernels = len(chains) if machine.name == "cpu" else None
    x = torch.eye(64, dtype=dtype)
    assert not machine.check(products, x, route="capture", tolerance=0, kernels=kernels).fallbacks


@pytest.mark.parametrize("kind", [Int8, Halves])
def test_freezing_keeps_the_weights_packed(kind):
    layer, x = kind(2048, 512, torch.bfloat16, 32), randn(4, 2048, dtype=torch.bfloat16)
    with torch.no_grad():
        assert not stores_weights(check(layer, x, freezing=True), x)


def test_the_backward_decodes_the_weights_again():
    layer = Halves(256, 128, torch.float32, 32)
    compiled = check(layer, x := randn(20, 256, grad=True))
    result = compiled(x)
    assert max(tensor.nbytes for tensor in result.grad_fn.saved_tensors) <= layer.codes.nbytes


def test_a_group_out_of_range_is_an_error():
    layer, x = Gptq(128, 64, torch.float32, 32), randn(1, 128)
    compiled = check(layer, x)
    layer.groups[77] = 4
    with pytest.raises(IndexError):
        compiled(x)


def test_each_token_reads_its_own_experts():
    def experts(x, chosen):
        return torch.bmm(x, (codes[chosen] * scales[chosen]).mT)

    codes = quantized.codes(6, 80, 128, dtype=torch.int8).data
    scales = torch.rand(6, 80, 1) / 100
    chosen = torch.tensor([5, 0, 5])
    counts = CPU.check(experts, randn(3, 1, 128), chosen, route="capture", tolerance=1e-4)
    assert counts.kernel_steps == 1


@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3"])
@pytest.mark.parametrize("kind", [Halves, NormalFloat, Awq])
def test_narrower_vectors_in_a_package(kind, level, tmp_path):
    levels, own = kiln._native.cpu_levels()
    if level not in levels[:own]:
        pytest.skip(f"this processor lacks {level}")
    layer, x = kind(512, 128, torch.bfloat16, 32), randn(5, 512, dtype=torch.bfloat16)
    shapes = ({0: torch.export.Dim("rows", min=1, max=64)},)
    kiln.export(layer, x, path=tmp_path / "layer.kiln", target=level, dynamic_shapes=shapes)
    package = kiln.load(tmp_path / "layer.kiln")
    for rows in (1, 5, 50):
        x = randn(rows, 512, dtype=torch.bfloat16)
        assert_near(package(x), x.double() @ layer.weight().double().t())


@pytest.mark.parametrize("rows", [1, 40])
def test_atens_product_with_int8_weights(rows):
    layer, x = Int8(256, 64, torch.bfloat16, 1), randn(rows, 256, dtype=torch.bfloat16)
    layer.forward = lambda x: torch._weight_int8pack_mm(x, layer.codes, layer.scales[:, 0])
    check(layer, x)


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, torch.bfloat16), (5, torch.float32), (40, torch.half)]
)
def test_atens_product_with_int4_weights(rows, dtype):
    if not core.INT4_BLOCK:
        pytest.skip("PyTorch packs for this processor in a way that Kiln leaves to it")
    check(Packed(256, 128, dtype, 32), randn(rows, 256, dtype=dtype))


@pytest.fixture
def tiling_gpu(any_gpu):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_weight_int4pack_mm", quantized.multiply_by_tiled, "CPU")
        yield any_gpu


@pytest.mark.parametrize(
    ("rows", "group", "spans"), [(1, 128, 8), (8, 32, 8), (19, 256, 4), (3, 64, 2), (130, 128, 8)]
)
def test_int4_weights_in_a_gpus_layout(tiling_gpu, rows, group, spans):
    layer, x = Tiled(1024, 72, torch.bfloat16, group, spans), randn(rows, 1024).bfloat16()
    compiled = check(layer, x, machine=tiling_gpu)
    assert rows > 96 or not stores_weights(compiled, tiling_gpu.place(x))


def test_any_number_of_rows_with_int4_weights_in_a_gpus_layout(tiling_gpu):
    inputs = [randn(n, 1024).bfloat16() for n in (5, 40, 2)]
    check(Tiled(1024, 64, torch.bfloat16, 128), *inputs, machine=tiling_gpu, dynamic=True)


def test_int4_weights_that_fill_no_block_go_to_pytorch():
    layer, name = Packed(64, 80, torch.float32, 32), "aten._weight_int4pack_mm_for_cpu.default"
    CPU.check(layer, randn(2, 64), route="capture", fallbacks=[name])


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(("bits", "zero"), [(4, 8), (4, 255), (2, 1), (1, 3)])
def test_fields_with_a_constant_zero_point_are_exact(bits, zero, rows):
    def product(x):
        fields = [codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return F.linear(x, (torch.cat(fields, -1).float() - zero).flatten(1))

    codes = quantized.codes(24, 4, 16).data
    x = torch.randint(-3, 4, (rows, 512 // bits)).float()
    CPU.check(product, x, route="capture", tolerance=0, kernels=1)


@pytest.mark.parametrize("rows", [2, 7])
def test_int8_weights_that_are_scaled_afterwards(rows):
    layer = Int8(1003, 45, torch.bfloat16, 1)
    layer.forward = lambda x: F.linear(x, layer.codes.to(x.dtype)) * layer.scales[:, 0]
    check(layer, randn(rows, 1003, dtype=torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("rows", [1, 32])
def test_float8_products(rows, dtype):
    def products(x, scale, bias):
        rounded = (x / scale).to(torch.float8_e4m3fn)
        scaled = torch._scaled_mm(rounded, weight.t(), scale, scale * 3, bias, out_dtype=x.dtype)
        return scaled, F.linear(x, weight.to(x.dtype) * scale)

    weight, scale = randn(64, 128).to(dtype), torch.tensor(0.02)
    given = randn(rows, 128), scale, randn(64)
    CPU.check(products, *given, route="capture", tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_each_float8_weight_on_a_gpu(any_gpu, dtype):
    weight = any_gpu.place(torch.arange(256).to(torch.uint8).view(dtype).view(16, 16))
    x = torch.eye(16, dtype=torch.bfloat16)
    counts = any_gpu.check(
        lambda x: F.linear(x, weight.to(x.dtype)), x, route="capture", tolerance=0
    )
    assert counts.kernel_steps == 1 and not counts.fallbacks


def test_few_rows_of_integers_on_a_gpu(any_gpu):
    x, weight = (quantized.codes(n, 2048, dtype=torch.int8).data for n in (24, 48))
    x[0], weight[0] = -128, -127
    any_gpu.check(lambda x, w: torch._int_mm(x, w.t()), x, weight, route="capture")
