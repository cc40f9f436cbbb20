import json

import founding
import kiln
import pytest
import torch
from harness import Counts, observe, randn, run_python

SCALAR_WAVE = """
    import functools, json, os, torch, founding, kiln
    angle = torch.tensor(0.5, device=os.environ["DEVICE"], requires_grad=True)
    options = json.loads(os.environ["OPTIONS"])
    through_dynamo = functools.partial(torch.compile, backend="kiln")
    compile_ = kiln.compile if os.environ["ROUTE"] == "own" else through_dynamo
    wave = compile_(founding.scalar_wave, options=options)
    for _ in range(2):
        angle.grad = None
        result = wave(angle)
        result.backward()
        torch.testing.assert_close((result, angle.grad), (angle.sin(), angle.cos()))
    print(json.dumps(kiln.stats()))
"""


def test_scalar_wave_from_a_warm_cache(real_machine, tmp_path):
    def run(route, options):
        done = run_python(
            SCALAR_WAVE,
            KILN_CACHE_DIR=str(tmp_path),
            DEVICE=real_machine.device,
            ROUTE=route,
            OPTIONS=options,
        )
        assert done.returncode == 0, done.stderr
        stats = json.loads(done.stdout)
        return stats["compiled_runs"], stats["kernels_compiled"], stats["cache_hits"]

    assert run("own", "{}") == (2, 2, 0)
    for route in ("own", "dynamo"):
        assert run(route, '{"cpp_wrapper": true}') == (2, 0, 2)


def test_spectral(machine):
    model = founding.Spectral().to(machine.device)
    calls = [(randn(batch, 6),) for batch in (7, 40)]
    settings = {"fallbacks": ["aten._linalg_eigh.default"], "tolerance": 1e-4}
    machine.check_calls(model, calls, dynamic=True, **settings)
    machine.check_calls(model, calls, route="capture", **settings)


@pytest.mark.parametrize("route", ["compile", "capture"])
def test_slope_of_nested_staircase(machine, route):
    machine.check(founding.slope_of_nested_staircase, randn(40), tolerance=1e-4, route=route)


@pytest.mark.parametrize("route", ["compile", "capture"])
@pytest.mark.parametrize("functionalizes", [False, True])
def test_checkpointed_dropout(machine, functionalizes, route):
    before = kiln.stats()
    args = randn(12, 8, grad=True), randn(8, 20, grad=True)
    expected = observe(founding.checkpointed_dropout, machine.place(args))
    with torch._functorch.config.patch(functionalize_rng_ops=functionalizes):
        compiled = getattr(machine, route)(founding.checkpointed_dropout)
        for _ in range(3):
            torch.testing.assert_close(observe(compiled, machine.place(args)), expected)
    assert Counts.since(before).compiled_runs == 4


def train_routed(function, device):
    torch.manual_seed(0)
    founding.NOTES.clear()
    x, weight = randn(32, 8).to(device), randn(8, 4).to(device).requires_grad_()
    budget, counts = (
        torch.tensor(0.5, device=device),
        torch.zeros(4, dtype=torch.int64, device=device),
    )
    losses = []
    for _ in range(10):
        loss = function(x, weight, budget, counts)
        (gradient,) = torch.autograd.grad(loss, weight)
        with torch.no_grad():
            weight -= 1e-4 * gradient
            budget += 0.125
        losses.append(loss.detach())
    return losses, weight, counts, list(founding.NOTES)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_routed_loss(machine):
    before = kiln.stats()
    compiled = machine.compile(founding.routed_loss, mode="reduce-overhead")
    actual, expected = (train_routed(f, machine.device) for f in (compiled, founding.routed_loss))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    counts = Counts.since(before)
    assert (counts.programs, counts.compiled_runs) == (2, 18)
    # Before the effect, after the size from data, and in the backward. A lone launch needs none.
    assert counts.graph_segments == (3 if machine.name == "cuda" else 0)


def test_routed_loss_is_recorded(machine):
    before = kiln.stats()
    compiled = machine.capture(founding.routed_loss)
    actual, expected = (train_routed(f, machine.device) for f in (compiled, founding.routed_loss))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    counts = Counts.since(before)
    assert counts.compiled_runs >= 14
    assert counts.graph_segments == (3 if machine.name == "cuda" else 0)
