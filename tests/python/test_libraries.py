"""How products, convolutions and ops without a lowering reach PyTorch."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import randn

UNCAPTURED = {"cuda_graphs": False}


def shapes_given_to(op, function, *args):
    """The sizes and strides of the op's tensor operands, for each call."""
    function(*args)
    with torch.profiler.profile(record_shapes=True) as profile:
        function(*args)
    with tempfile.NamedTemporaryFile("r") as trace:
        profile.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    calls = [event["args"] for event in events if event["name"] == op]
    return [(call["Input Dims"], call["Input Strides"]) for call in calls]


def test_products_that_go_to_pytorch_are_counted(machine):
    def layer(x, weight, bias):
        hidden = F.linear(x, weight, bias).relu()
        return hidden @ hidden.mT

    args = randn(3, 5, 8), randn(6, 8), randn(6)
    counts = machine.check(layer, *(x.double() for x in args), kernels=1)
    assert counts.fallbacks == {"aten.addmm.default": 1, "aten.bmm.default": 1}
    assert machine.name == "emulator" or not machine.check(layer, *args).fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_products_of_every_layout_go_to_cublas(gpu, dtype):
    def products(a, b, row):
        return (
            a @ b,
            a[0].T @ b[0].T,
            a[1, 1:, 1:] @ b[1, 1:, ::2],
            a[0].expand(3, -1, -1) @ b,
            row.expand(5, -1) @ b[0].T,
            torch.addmm(row, a[0], b[0]),
            torch.addmm(row[1:], a[0], b[0, :, 1:], alpha=0.5),
            torch.addmm(a[0, :, :1], a[0], b[0], beta=2),
            torch.addmm(row / 0, a[0], b[0], beta=0),
            torch.baddbmm(row, a, b, beta=-1, alpha=2),
        )

    calls = [
        [randn(*shape, dtype=dtype) / 8 for shape in [(3, n, k), (3, k, n), (n,)]]
        for n, k in [(24, 16), (131, 139)]
    ]
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    for dynamic in (False, True):
        assert not gpu.check_calls(products, calls, dynamic=dynamic, tolerance=tolerance).fallbacks


def test_attention(machine):
    def attend(qkv):
        q, k, v = qkv.view(2, 16, 3, 4, 32).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    counts = machine.check(attend, randn(2, 16, 384, grad=True), tolerance=1e-4)
    assert len(counts.fallbacks) == (0 if machine.name == "cpu" else 2)


def test_op_without_a_lowering_runs_between_kernels(machine):
    def ranked(x):
        values, positions = (x * 2).kthvalue(3, 1)
        return values.exp() + positions

    machine.check(ranked, randn(4, 30), kernels=2, fallbacks=["aten.kthvalue.default"])


def test_unaligned_product_is_padded_on_a_gpu(machine):
    def logits(x, weight):
        return F.linear(x, weight).float()

    args = randn(128, 128, dtype=torch.bfloat16), randn(131, 128, dtype=torch.bfloat16)
    if machine.name == "emulator":
        [(shapes, _)] = shapes_given_to("aten::mm", machine.warmed(logits), *machine.place(args))
        assert shapes[1] == [128, 136]
    machine.check(logits, *((x / 8).requires_grad_() for x in args), tolerance=2e-2)


def test_convolutions_run_channels_last_and_results_keep_their_layout(machine):
    def network(x, first, second):
        return F.conv2d(F.max_pool2d(F.conv2d(x, first).relu(), 2), second).tanh()

    args = randn(2, 3, 14, 14), randn(8, 3, 3, 3) / 4, randn(4, 8, 3, 3) / 8
    calls = shapes_given_to(
        "aten::convolution", machine.warmed(network, options=UNCAPTURED), *machine.place(args)
    )
    assert [strides[0][1] for _, strides in calls] == ([] if machine.name == "cpu" else [1, 1])
    machine.check(network, *(x.requires_grad_() for x in args), tolerance=1e-3)


def test_kernels_run_on_the_current_stream(gpu):
    compiled = gpu.warmed(lambda x: x + 1)
    x = torch.zeros(1000, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would overtake the fill
        x.fill_(2)
        assert compiled(x).eq(3).all()
