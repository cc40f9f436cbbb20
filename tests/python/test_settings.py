"""Each op runs under the settings that were in force for it in eager."""

import contextlib

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, randn

pytestmark = pytest.mark.own_process


@contextlib.contextmanager
def tf32_products(allows):
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allows
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def tf32_convolutions(allows):
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=allows)


def is_exact(result, truth):
    return bool((result - truth).norm() < 2e-5 * truth.norm())


def check_precisions(setting, op, x, weight, around):
    def function(x):
        with setting(not around):
            inner = op(x, weight)
        return inner.relu(), op(x.neg(), weight).neg().relu()

    truth = op(x.double(), weight.double()).relu()
    compiled, before = kiln.compile(function, fullgraph=True), kiln.stats()
    with setting(around):
        for call in [function, *[compiled] * 6]:
            assert [is_exact(y, truth) for y in call(x)] == [around, not around]
    assert Counts.since(before).compiled_runs == 5


@pytest.mark.parametrize("around", [True, False])
def test_tf32_around_one_product(gpu, around):
    check_precisions(
        tf32_products, torch.mm, *gpu.place([randn(256, 512), randn(512, 256)]), around
    )


@pytest.mark.parametrize("around", [True, False])
def test_cudnn_flags_around_one_convolution(gpu, around):
    x, weight = gpu.place([randn(8, 64, 32, 32), randn(64, 64, 3, 3)])
    check_precisions(tf32_convolutions, F.conv2d, x, weight, around)


def test_a_backward_has_the_settings_of_its_own_time(gpu):
    x, weight, seed = gpu.place([randn(256, 512, grad=True), randn(512, 256), randn(256, 256)])
    compiled, truth = (
        kiln.compile(lambda y: y @ weight, fullgraph=True),
        seed.double() @ weight.double().T,
    )
    for forward, backward in [(True, False)] * 3 + [
        (True, True),
        (False, True),
        (False, False),
    ] * 3:
        with tf32_products(forward):
            result = compiled(x)
        with tf32_products(backward):
            before, [gradient] = kiln.stats(), torch.autograd.grad(result, x, seed)
        assert is_exact(gradient, truth) != backward
    assert Counts.since(before).compiled_runs == 1


def test_a_custom_backward_has_them_too():
    @torch.library.custom_op("settings::flag", mutates_args=())
    def flag(x: torch.Tensor) -> torch.Tensor:
        return x * (2 if torch.backends.mkldnn.enabled else 3)

    class Flagged(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: flag(gradient))

    compiled, x = kiln.compile(lambda y: Flagged.apply(y), fullgraph=True), randn(1, grad=True)
    for is_enabled in (False, False, True, True, False):
        result, torch.backends.mkldnn.enabled = compiled(x), is_enabled
        before, [gradient] = kiln.stats(), torch.autograd.grad(result, x)
        torch.backends.mkldnn.enabled = True
        assert gradient.item() == (2 if is_enabled else 3)
    assert Counts.since(before).compiled_runs == 1


def test_only_the_ops_that_can_tell_leave_kilns_kernels():
    def function(x):
        with torch.backends.mkldnn.flags(enabled=False):
            y = (x @ x).sin().sum(0)
        return y @ x

    [program] = kiln.explain(function, fullgraph=True)(randn(8, 8)).programs
    assert [step.name for step in program.steps if step.fallback] == ["aten.mm.default"]
