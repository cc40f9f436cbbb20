import copy
from functools import partial

import kiln
import pytest
import torch
from architectures import ARCHITECTURES
from harness import Counts
from kiln._compile import api
from kiln._programs.compiler import ProgramCompiler

# Besides products, convolutions and attention.
MAY_FALL_BACK = ("dropout", "bernoulli", "rand", "histc", "grouped_mm", "rnn")


def observe(model, inputs, trains):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.set_grad_enabled(trains):
        result = model.train(trains)(**inputs)
    result = getattr(result, "last_hidden_state", result)
    if not trains:
        return [[result]]
    result.backward(torch.randn(result.shape, device=result.device))
    buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
    return [[result], [parameter.grad for parameter in model.parameters()], buffers]


def assert_near(actual, expected):
    """Each tensor by its own norm. One that should be zero holds the rounding of its group."""
    for ours, eagers in zip(actual, expected, strict=True):
        assert [x is None for x in ours] == [x is None for x in eagers]
        pairs = [pair for pair in zip(ours, eagers, strict=True) if pair[0] is not None]
        errors = torch.tensor([(own - other).norm().item() for own, other in pairs])
        norms = torch.tensor([other.norm().item() for _, other in pairs])
        assert errors.norm() <= 1e-4 * norms.norm()
        assert (errors <= 1e-3 * norms + 1e-6 * norms.norm()).all()


@pytest.mark.parametrize("route", ["capture", "compile"])
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch._dynamo.config.patch(allow_rnn=True)
def test_inference_and_training_match_eager(real_machine, name, route):
    model, inputs = ARCHITECTURES[name]()
    model, inputs = model.to(real_machine.device), real_machine.place(inputs)
    # Where DeBERTa's helpers are TorchScript, they make tensors that a recording cannot see.
    is_whole = route == "capture" and name != "deberta"
    compiled = getattr(real_machine, route)(copy.deepcopy(model), fullgraph=is_whole)
    for trains in (False, True):
        before = kiln.stats()
        for _ in range(3):
            assert_near(*(observe(m, inputs, trains) for m in (compiled, model)))
        counts = Counts.since(before)
        assert counts.kernel_steps and counts.compiled_runs >= 1 + trains
        assert not [
            op
            for op in counts.unexpected_fallbacks(real_machine)
            if not any(word in op for word in MAY_FALL_BACK)
        ]


@pytest.mark.parametrize("name", ["qwen3", "whisper", "segformer", "efficientnet", "unet"])
def test_a_gpu_package_needs_only_cublas(any_gpu, name, monkeypatch):
    monkeypatch.setattr(api, "ProgramCompiler", partial(ProgramCompiler, is_for_package=True))
    model, inputs = ARCHITECTURES[name]()
    model, inputs, before = model.to(any_gpu.device), any_gpu.place(inputs), kiln.stats()
    compiled = any_gpu.capture(copy.deepcopy(model))
    for _ in range(3):
        assert_near(*(observe(m, inputs, trains=False) for m in (compiled, model)))
    counts = Counts.since(before)
    # The emulator has no cuBLASLt.
    left = {op for op in counts.fallbacks if any_gpu.name == "cuda" or "mm." not in op}
    assert counts.compiled_runs and not left, counts
