"""Tensors and modes that generated kernels must not take at face value."""

import kiln
import pytest
import torch
from harness import Counts, Machine, randn

CASES = {
    "conjugate": (
        lambda z: (z * z).imag + z.real,
        lambda: [torch.randn(9, dtype=torch.cfloat).conj()],
    ),
    "negative_view": (
        lambda x: x.exp() + 1,
        lambda: [torch.randn(9, dtype=torch.cfloat).conj().imag],
    ),
    "made_conjugate": (
        lambda z: z.conj().imag * 2 + 1,
        lambda: [torch.randn(9, dtype=torch.cfloat)],
    ),
    "float8": (lambda x: (x * 2).to(torch.float8_e4m3fn).float() + 1, lambda: [randn(20)]),
    "uint16": (lambda x: x.int() * 2, lambda: [torch.arange(9).to(torch.uint16)]),
    "bits": (
        lambda x: ((x + 1).view(torch.int32) & ~255).view(torch.float32) * 2,
        lambda: [randn(20)],
    ),
    "forward_mode": (lambda x: torch.func.jvp(torch.sin, (x,), (x * 2,)), lambda: [randn(5)]),
    "same_tensor_twice": (lambda x, y: x.add_(1) * y, lambda: [randn(9)] * 2),
    "overlapping_views": (
        lambda x, y: x.mul_(2)[1:] + y[1:],
        lambda: (lambda b: [b[:6], b[3:]])(randn(9)),
    ),
    "expanded": (lambda x: (x + 1).sum(0), lambda: [randn(7).expand(5, 7)]),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    function, make_arguments = CASES[name]
    before, outcomes, compiled = kiln.stats(), [], Machine("cpu").compile(function)
    compiled(*make_arguments())
    for version in (compiled, function):
        torch.manual_seed(0)
        arguments = make_arguments()
        outcomes.append((version(*arguments), arguments))
    torch.testing.assert_close(*outcomes)
    counts = Counts.since(before)
    assert counts.compiled_runs == counts.eager_runs and counts.kernel_steps


def test_inference_mode():
    def function(x, state):
        return (state.add_(x) @ x).softmax(0)

    with torch.inference_mode():
        Machine("cpu").check(function, randn(6, 6), randn(6, 6))


def test_meta_tensors():
    result = Machine("cpu").compile(lambda x: (x @ x.T).relu())(torch.empty(3, 5, device="meta"))
    assert (result.device.type, result.shape) == ("meta", (3, 3))


def test_writing_an_input_advances_its_version():
    x = randn(4, grad=True) * 1
    square = x * x
    with torch.no_grad():
        Machine("cpu").warmed(lambda y: y.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.sum().backward()
