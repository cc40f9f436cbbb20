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
MAY_FALL_BACK = ("dropout", "bernoulli", "rand", "topk", "sort", "histc", "grouped_mm", "rnn")


def observe(model, inputs, trains):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.set_grad_enabled(trains):
        result = model.train(trains)(**inputs)
    result = getattr(result, "last_hidden_state", result)
    if not trains:
        return [result]
    result.backward(torch.randn(result.shape, device=result.device))
    # Through AOTAutograd, a parameter that only an unused result depends on gets zeros, not None.
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    buffers = [result.new_ones(1), *(b for b in model.buffers() if b.is_floating_point())]
    return [result, *(torch.cat([x.flatten() for x in group]) for group in (gradients, buffers))]


@pytest.mark.parametrize(
    ("name", "route"),
    [
        (name, route)
        for k, name in enumerate(ARCHITECTURES)
        for route in ("capture", ("compile", "trace")[k % 2])
    ],
)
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
            observed = (observe(m, inputs, trains) for m in (compiled, model))
            for ours, eagers in zip(*observed, strict=True):
                assert (ours - eagers).norm() <= 1e-4 * eagers.norm()
        counts = Counts.since(before)
        assert counts.kernel_steps and counts.compiled_runs >= 1 + trains
        assert not [
            op
            for op in counts.unexpected_fallbacks()
            if not any(word in op for word in MAY_FALL_BACK)
        ]


@pytest.mark.parametrize("name", ["qwen3", "whisper", "segformer", "efficientnet", "unet"])
def test_a_gpu_package_needs_only_cublas(any_gpu, name, monkeypatch):
    monkeypatch.setattr(api, "ProgramCompiler", partial(ProgramCompiler, is_for_package=True))
    model, inputs = ARCHITECTURES[name]()
    model, inputs, before = model.to(any_gpu.device), any_gpu.place(inputs), kiln.stats()
    compiled = any_gpu.capture(copy.deepcopy(model))
    for _ in range(3):
        [ours], [eagers] = (observe(m, inputs, trains=False) for m in (compiled, model))
        assert (ours - eagers).norm() <= 1e-4 * eagers.norm()
    counts = Counts.since(before)
    # The emulator has no cuBLASLt.
    left = {op for op in counts.fallbacks if any_gpu.name == "cuda" or "mm." not in op}
    assert counts.compiled_runs and not left, counts
