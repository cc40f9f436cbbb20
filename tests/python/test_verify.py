"""kiln.verify passes what is right, and finds what is wrong."""

import kiln
import pytest
import torch
import transformers as hf
from architectures import DECODER
from harness import line_with, randn
from kiln import _native
from kiln._private import core
from kiln._recording import ops
from torch import nn

aten = torch.ops.aten


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = self.layers[0](x).relu().softmax(1) * 9
        x = self.layers[1](x).tanh()  # planted
        return self.layers[2](x.sin()).tanh()


@pytest.fixture
def mislower(monkeypatch):
    """Has one op lowered as another, while PyTorch still runs the right one."""

    def plant(op, wrong):
        monkeypatch.setattr(
            ops.describe(op), "traits", lambda *_: _native.OpTraits(str(wrong), is_pointwise=True)
        )
        right = core.signature
        monkeypatch.setattr(
            core,
            "signature",
            lambda own: right(own)._replace(name=str(wrong)) if own is op else right(own),
        )

    return plant


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_wrong_lowering_is_found(real_machine, mislower, dynamic):
    model, x = Model().to(real_machine.device), randn(8, 16).to(real_machine.device)
    assert kiln.verify(model, dynamic=dynamic)(x)
    mislower(aten.tanh.default, aten.erf.default)
    verdict = kiln.verify(model, dynamic=dynamic)(x)
    assert not verdict and line_with("planted") in str(verdict)
    assert verdict.culprit.op == "aten.erf.default" and "erf" in verdict.culprit.kernel


def test_a_wrong_gradient_is_found(mislower):
    mislower(aten.tanh_backward.default, aten.sigmoid_backward.default)
    verdict = kiln.verify(lambda x: x.exp().tanh().sin())(randn(40, grad=True))  # gradient
    assert [one.agrees for one in verdict.comparisons] == [True, False]
    assert verdict.culprit.op == "aten.sigmoid_backward.default"
    assert line_with("gradient") in str(verdict)


def test_a_wrong_constant_is_found(mislower):
    mislower(aten.ones_like.default, aten.zeros_like.default)
    verdict = kiln.verify(lambda x: x.sin() + torch.ones_like(x))(randn(9))
    assert verdict.culprit.op == "aten.zeros_like.default"


def test_a_wrong_write_is_found(mislower):
    mislower(aten.sin.default, aten.tanh.default)
    verdict = kiln.verify(lambda x, out: out.copy_(x.sin()).ndim)(randn(9) / 10, torch.zeros(9))
    assert "what it writes to arguments[1]" in str(verdict) and verdict.culprit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_transformer_agrees(real_machine, dtype):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)).to(real_machine.device, dtype)
    ids = torch.randint(99, (2, 12), device=real_machine.device)
    verdict = kiln.verify(model)(ids, labels=ids, use_cache=False)
    assert verdict, verdict
    errors = {one.name: one.eager_error for one in verdict.comparisons}
    rounding = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    assert 0 < errors["the gradient of lm_head.weight"] < 16 * rounding


def test_the_referee_excuses_what_rounding_explains():
    x = randn(4096) * 1e3
    x = torch.cat([x, -x[torch.randperm(4096)], torch.ones(1)])
    [comparison] = kiln.verify(lambda x: x.sum())(x).comparisons
    assert comparison.agrees and comparison.kiln_error > 1e-5


def test_nans_and_integers_must_match(mislower):
    x = torch.tensor([-1.0, 0.0, 4.0, float("inf")])
    assert kiln.verify(lambda x: (x.sqrt(), x.log(), x.argmax(), x[:0] + 1))(x)
    mislower(aten.sqrt.default, aten.abs.default)
    assert not kiln.verify(torch.sqrt)(torch.tensor([-1.0, 1.0]))
    assert not kiln.verify(lambda x: x.sqrt().long())(torch.tensor([4.0, 1.0]))


def test_what_was_not_verified_is_no_pass():
    counter, x = iter(range(1, 99)), randn(3)
    for function, reason in [
        (lambda x: x * next(counter), "two eager calls"),
        (lambda x: None, "neither gives nor writes"),
        (lambda x: x, "Nothing was compiled"),
    ]:
        verdict = kiln.verify(torch.compile(function))(x)
        assert not verdict and reason in str(verdict)


def test_a_fault_of_capture_blames_no_kernel():
    def function(x):
        return x.sin() + torch.compiler.is_compiling()

    verdict = kiln.verify(torch.compile(function))(randn(3))
    assert not verdict and "No kernel is the cause" in str(verdict)


def test_a_write_to_an_expanded_view():
    def function(x):
        return x.expand(2, 2, 3)[..., 1:].select(1, -1).fill_(3).sigmoid()

    compiled = kiln.compile(function)
    recorded, *_, settled = (compiled(torch.zeros(2, 3)) for _ in range(6))
    verdict = kiln.verify(function)(torch.zeros(2, 3))
    assert [one.eager_error < 1e-7 for one in verdict.comparisons] == [True, True]
    assert torch.equal(settled, recorded)
    assert "Nothing was compiled" in str(verdict)


class Quantizing(nn.Linear):
    def __init__(self, width, through):
        super().__init__(width, width)
        self.through = through

    def forward(self, x):
        step = x.abs().amax() / 127
        return super().forward((x / step).round().to(self.through).float() * step)


def quantized_network(kind):
    def layer():
        return nn.Linear(256, 256) if kind == "library" else Quantizing(256, kind)

    blocks = [nn.Sequential(nn.LayerNorm(256), layer(), nn.Tanh()) for _ in range(4)]
    model = nn.Sequential(*blocks).eval()
    return torch.ao.quantization.quantize_dynamic(model) if kind == "library" else model


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", ["library", torch.float32, torch.int8], ids=str)
@torch.no_grad()
def test_a_rounding_may_tip_a_quantizer_over(kind):
    verdict = kiln.verify(quantized_network(kind))(randn(2048, 256))
    assert verdict and verdict.comparisons[0].kiln_error > 1e-5, verdict


@torch.no_grad()
def test_a_quantizer_excuses_no_wrong_lowering(mislower):
    mislower(aten.tanh.default, aten.erf.default)
    verdict = kiln.verify(quantized_network(torch.int8))(randn(64, 256))
    assert not verdict and verdict.culprit.op == "aten.erf.default"
