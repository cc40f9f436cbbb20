"""kiln.explain leads from what Kiln did to the user's own lines."""

import copy
import json

import kiln
import pytest
import torch
from harness import Machine, line_with, randn
from kiln._inspection.explainer import Explainer
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32), nn.BatchNorm1d(32)

    def forward(self, x):
        x = self.norm(self.linear(x)).tanh()  # fused
        return x.logcumsumexp(1)  # planted fallback


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.scale = nn.Sequential(Block(), Block()), 2.0

    def forward(self, x):
        x = self.blocks(x)
        return x * self.scale  # planted recompile


def steps_of(report):
    return [step for program in report.programs for step in program.steps]


ROUTES = {
    "plain": lambda model: model,
    "kiln.compile": kiln.compile,
    "dynamic": kiln.compile(dynamic=True),
    "torch.compile": lambda model: torch.compile(model, backend="kiln"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_fallback_leads_to_its_line_and_module(real_machine, route):
    model, x = Model().to(real_machine.device), randn(8, 32).to(real_machine.device)
    report = kiln.explain(ROUTES[route](model))(x)
    assert "aten.logcumsumexp.default: it has no lowering" in str(report)
    assert line_with("planted fallback") in str(report)

    forward, backward = report.programs
    ops = [step.ops[0] for step in forward.steps if "logcumsumexp" in step.name]
    assert [op.module.partition("blocks")[2] for op in ops] == [".0", ".1"]
    assert all(op.operands.startswith("f32[") for op in ops)
    gradient = next(op for step in backward.steps for op in step.ops if "tanh_backward" in op.name)
    assert (f"{gradient.file}:{gradient.line}", gradient.is_backward) == (line_with("fused"), True)
    assert all(step.seconds > 0 for step in steps_of(report))


def test_a_kernel_has_a_name_its_source_and_its_amounts():
    x, weight = randn(128, 64), randn(64, 256)
    for _ in range(2):  # The second program comes from the cache.
        report = kiln.explain(lambda x: (x @ weight).relu())(x)
        [step] = steps_of(report)
        assert step.name.startswith("kiln_product_mm_relu_")
        assert step.name in report.programs[0].sources[step.name]
        assert step.operations == pytest.approx(2 * 128 * 64 * 256, rel=0.05)
        assert step.live_bytes == 4 * 128 * 256
        assert step.bytes == x.nbytes + weight.nbytes + step.live_bytes
    assert "plan" not in report.programs[0].compile_seconds
    assert json.loads(json.dumps(report.as_dict()))["programs"][0]["steps"][0]["name"] == step.name


@torch.no_grad()
def test_layers_that_share_a_value_share_their_kernels_too():
    def function(x, y):
        for _ in range(3):
            x = (x.sin() + y.abs()).cumsum(0)
        return x

    [program] = kiln.explain(function)(randn(8, 8), randn(8)).programs
    bodies = {source.partition("(")[2] for source in program.sources.values()}
    assert len(bodies) == len(program.sources) < len(program.steps)


@torch.no_grad()
def test_a_recompile_leads_to_the_line_that_reads_what_changed():
    model, x = kiln.compile(Model().eval()), randn(8, 32)
    model(x)
    model.scale = 3.0
    [(what, reason, line)] = kiln.explain(model)(x).events
    assert (what, line) == ("a call is recorded again", line_with("planted recompile"))
    assert reason.endswith("scale has changed")


def test_other_causes_of_recompiles():
    def function(x, flag=False):
        return x + 1 if x.sum() > 0 else x - 1  # branch

    explain = kiln.explain(function)
    explain(torch.ones(4))
    explain(-torch.ones(4))
    with torch.no_grad():
        explain(torch.ones(4))
    branch, setting, size = explain(torch.ones(5)).events
    assert branch[1:] == ("a value that it reads from a tensor has changed", line_with("branch"))
    assert "grad mode" in setting.reason
    assert size.reason == "argument 0 was float32[4] on cpu and is float32[5] on cpu"


def test_state_that_changes_is_named():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1  # counter
            return x * self.calls

    report = kiln.explain(Counting())(randn(3))
    [again] = [event for event in report.events if "recorded again" in event.what]
    assert "calls" in again.reason and again.line == line_with("counter")
    assert len(report.programs) == 1


def test_a_graph_break_has_its_line():
    def function(x):
        x = x.sin()
        print(end="")  # break
        return x.cos()

    events = kiln.explain(torch.compile(function))(randn(3)).events
    assert ("Dynamo breaks a graph", line_with("break")) in [(e.what, e.line) for e in events]


def test_a_function_that_dynamo_skips_is_reported():
    def function(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    assert "Dynamo leaves code to eager" in str(kiln.explain(torch.compile(function))(randn(3)))


def test_what_cuts_a_cuda_graph_is_named():
    def function(x):
        y = x.softmax(0).softmax(1)
        return (y * y.max().item()).softmax(0).softmax(1)  # read

    explain = Explainer(Machine("emulator").capture(function), {})
    report = explain(randn(64, 48))
    assert [segment.is_graph for segment in report.programs[0].segments] == [True, False, True]
    assert f"it reads a tensor's value\n    at {line_with('read')}" in str(report)


@pytest.mark.parametrize("inspect", [kiln.explain, kiln.verify])
def test_tensors_and_generators_are_put_back(real_machine, inspect):
    model = nn.Sequential(nn.LazyLinear(32), nn.Dropout(), Block()).to(real_machine.device)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=1, fused=True)

    def step(x):
        model(x.mul_(2)).sum().backward()
        optimizer.step()
        model.zero_grad()

    x = randn(8, 4).to(real_machine.device)
    before = copy.deepcopy((x, model[2].state_dict(), torch.get_rng_state()))
    assert inspect(step)(x)
    torch.testing.assert_close(
        (x, model[2].state_dict(), torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert 0 < model[0].weight.abs().max() <= 0.5


def test_a_method_that_calls_the_compiled_forward():
    class Twice(nn.Linear):
        def twice(self, x):
            return self(self(x))

    model = kiln.compile(Twice(4, 4).requires_grad_(False))
    assert len(kiln.explain(model.twice)(randn(2, 4)).programs) == 1
    assert kiln.verify(model.twice)(randn(2, 4))


def test_bad_subjects():
    with pytest.raises(TypeError, match="function or a module, not int"):
        kiln.explain(3)
    with pytest.raises(TypeError, match="compiled already"):
        kiln.explain(kiln.compile(torch.sin), cache=False)


def test_the_profiler_shows_kernels_by_name(real_machine):
    compiled, x = kiln.compile(lambda x: x.sin().softmax(1)), randn(8, 8).to(real_machine.device)
    compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert any(event.name.startswith("kiln_reduce_sin_softmax_") for event in profile.events())
