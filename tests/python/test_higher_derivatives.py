"""Backward passes under create_graph=True, and several passes through one call."""

import itertools
import random
import warnings

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, Machine, randn
from sequences import SIZES, check
from torch import nn
from torch.autograd import grad
from torch.testing._internal import common_methods_invocations as database

STEPS = 8
# By then each derivative has been recorded, and so has its backward pass.
SETTLED = 5


def settles(program, compile_):
    """Holds a program that yields once a step to eager, and gives the counts of its last steps."""
    marks = []

    def marked(own):
        for step, seen in enumerate(program(own)):
            marks.extend([kiln.stats()] * (step == SETTLED - 1))
            yield seen

    check(marked, compile_)
    counts = Counts.since(marks[-1])
    assert counts.compiled_runs and not (counts.eager_runs or counts.programs), counts
    return counts


def network(*more):
    return nn.Sequential(nn.Linear(2, 8), *more, nn.Tanh(), nn.Linear(8, 1))


def gradients(model):
    found = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return found


@pytest.mark.parametrize("route", ["capture", "compile"])
def test_a_loss_with_first_and_second_derivatives(machine, route):
    def program(compile_):
        model = compile_(network().to(machine.device))
        for _ in range(STEPS):
            points = machine.place(randn(9, 2, grad=True))
            u = model(points)
            [slope] = grad(u.sum(), points, create_graph=True)
            [bend] = grad(slope[:, 0].sum(), points, create_graph=True)
            (slope[:, 1] + u[:, 0] * slope[:, 0] - bend[:, 0]).square().sum().backward()
            yield u, slope, bend, points.grad, gradients(model)

    # Three calls go forward, and one program goes back through all of them.
    assert settles(program, getattr(machine, route)).compiled_runs == 4 * (STEPS - SETTLED)


LAYERS = {
    "dropout": lambda: nn.Dropout(0.4),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_gradient_penalty(real_machine, layer):
    def program(compile_):
        device = real_machine.device
        maker, critic = nn.Linear(3, 2).to(device), compile_(network(LAYERS[layer]()).to(device))
        for _ in range(STEPS):
            fake = maker(randn(6, 3).to(device))
            score = critic(fake)
            [slope] = grad(score.sigmoid().sum(), fake, create_graph=True)
            (score.mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
            draw = torch.rand(1, device=device)
            yield gradients(critic), gradients(maker), list(critic.buffers()), draw

    settles(program, real_machine.capture)


@pytest.mark.parametrize("used", ["all", "no value", "no slopes", "separately"])
def test_derivatives_that_branch_from_one_call(used):
    def program(compile_):
        model = compile_(network())
        for _ in range(STEPS):
            points = randn(9, 2, grad=True)
            u = model(points)
            [slope] = grad(u.sum(), points, create_graph=True)
            bends = [grad(slope[:, k].sum(), points, create_graph=True)[0][:, k] for k in (0, 1)]
            terms = [u.sin().sum(), slope.sin().sum(), sum(bends).square().sum()]
            if used == "separately":
                terms.pop().backward(retain_graph=True)
            elif used != "all":
                del terms[used == "no slopes"]
            sum(terms).backward()
            yield points.grad, gradients(model)

    settles(program, kiln.compile)


def test_an_input_that_comes_from_the_weights(machine):
    """Autograd would go on through such an input, and count that way twice."""

    def program(compile_):
        model = compile_(
            nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).to(machine.device)
        )
        for _ in range(STEPS):
            middle = model[0](machine.place(randn(4, 3)))
            middle.retain_grad()
            first = grad(model(middle).square().sum(), list(model.parameters()), create_graph=True)
            second = grad(sum(g.sin().sum() for g in first), model[0].weight, create_graph=True)
            second[0].square().sum().backward()
            yield first, second, middle.grad, gradients(model)

    settles(program, machine.capture)


def test_forces_at_sizes_that_vary(machine):
    def program(compile_):
        model = compile_(network().to(machine.device))
        for size in SIZES + SIZES[::-1]:
            positions = machine.place(randn(size, 2, grad=True))
            [forces] = grad(model(positions).sum(), positions, create_graph=True)
            forces.square().sum().backward()
            yield forces, gradients(model)

    counts = check(program, machine.capture)
    assert counts.programs <= 8 and counts.eager_runs <= 8 and counts.compiled_runs >= 40, counts


def test_results_in_containers_and_under_autocast():
    class Output:
        def __init__(self, parts):
            self.parts = parts

    def program(compile_):
        layer = nn.Linear(4, 4)
        compiled = compile_(lambda x: Output({"halves": layer(layer(x).sin()).chunk(2, 1)}))
        for _ in range(STEPS):
            x = torch.ones(2, 4, requires_grad=True)
            with torch.autocast("cpu", torch.float16):
                half = compiled(x).parts["halves"][1]
            [slope] = grad(half.float().sum(), x, create_graph=True)
            slope.square().sum().backward()
            yield slope.round(decimals=2), layer.weight.grad.norm().round(decimals=1)

    settles(program, kiln.compile)


def test_hooks_on_inputs_fire_once_a_pass():
    def program(compile_):
        model, seen = compile_(network()), []
        model[0].weight.register_hook(lambda g: (seen.append(1), g * 2)[1])
        for _ in range(STEPS):
            [first] = grad(model(randn(3, 2)).sum(), model[0].weight, create_graph=True)
            first.square().sum().backward()
            yield first, gradients(model), len(seen)

    settles(program, kiln.compile)


def ends_in_tanh(compile_, watches):
    compiled = compile_(lambda x: (x * 2).tanh())
    for is_watched in watches:
        x = randn(3, grad=True)
        y = compiled(x)
        [slope] = grad(y.sum(), x, create_graph=True)
        if is_watched:
            y.register_hook(lambda g: g * 3)
        (slope.square() + y).sum().backward()
        yield x.grad


def test_a_saved_result_that_is_watched_gets_all_of_its_gradient():
    assert not check(lambda own: ends_in_tanh(own, [True] * 4)).compiled_runs
    settles(lambda own: ends_in_tanh(own, [False] * STEPS), kiln.compile)


def test_watching_it_only_later_is_refused():
    with pytest.raises(kiln.KilnError, match="Later calls run eagerly"):
        list(ends_in_tanh(kiln.compile, [False, False, True]))


def test_a_custom_op_still_runs_once_a_call():
    calls = []

    @torch.library.custom_op("kiln_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    def program(compile_):
        compiled = compile_(lambda x: x.sin() * counted(x.detach()))
        calls.clear()
        for _ in range(4):
            x = randn(3, grad=True)
            grad(compiled(x).sum(), x, create_graph=True)[0].sum().backward()
            yield x.grad, len(calls)

    assert check(program).compiled_runs == 1


def two_heads(compile_, steps_between):
    heads = [nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)) for _ in range(2)]
    compiled = compile_(lambda x: [head(x).square().sum() for head in heads])
    for _ in range(STEPS):
        for head, loss in zip(heads, compiled(randn(5, 4)), strict=True):
            loss.backward(retain_graph=steps_between)
            if steps_between:
                torch.optim.SGD(head.parameters(), lr=0.1).step()
        yield [gradients(head) for head in heads]


@pytest.mark.parametrize("steps_between", [False, True])
def test_each_loss_of_a_call_goes_back_by_itself(steps_between):
    counts = settles(lambda own: two_heads(own, steps_between), kiln.compile)
    assert counts.compiled_runs == 3 * (STEPS - SETTLED)


def test_a_pass_still_needs_what_it_had_saved():
    weight = randn(3, 3, grad=True)
    compiled = kiln.compile(lambda x: ((x @ weight).sum(), x.exp().sum()))
    for _ in range(4):
        for loss in compiled(randn(2, 3, grad=True)):
            loss.backward()
    first, second = compiled(randn(2, 3, grad=True))
    with torch.no_grad():
        weight += 1
    second.backward()
    with pytest.raises(RuntimeError, match="second time"):
        second.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        first.backward()


def test_per_sample_gradients(machine):
    def program(compile_):
        model = network().to(machine.device)
        weights = {name: own.detach() for name, own in model.named_parameters()}

        def loss(weights, x, y):
            return F.mse_loss(torch.func.functional_call(model, weights, x), y)

        compiled = compile_(torch.func.vmap(torch.func.grad(loss), (None, 0, 0)))
        for _ in range(STEPS):
            yield compiled(weights, *machine.place((randn(5, 2), randn(5, 1))))

    settles(program, machine.capture)


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.jacrev])
def test_a_transform_from_outside_warns_once(transform):
    def function(x):
        return x.sin().sum()

    compiled, x = kiln.compile(function), randn(3, 2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            torch.testing.assert_close(transform(compiled)(x), transform(function)(x))
    [warning] = caught
    assert "kiln.compile(torch.func.vmap(f))" in str(warning.message)
    assert warning.filename == __file__


SMOOTH = {
    op.full_name: op
    for op in database.op_db
    if op.supports_autograd and op.supports_gradgrad and torch.float64 in op.dtypes
}


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        names = sorted(SMOOTH)
        is_whole = metafunc.config.getoption("--every-op")
        metafunc.parametrize("name", names if is_whole else random.Random(0).sample(names, 16))


@pytest.mark.long
def test_gradgradcheck(name):
    op, before, checked = SMOOTH[name], kiln.stats(), 0
    samples = op.sample_inputs("cpu", torch.float64, requires_grad=True)
    small = (s for s in samples if torch.is_tensor(s.input) and 0 < s.input.numel() <= 64)
    for sample in itertools.islice(small, 2):

        def function(x, sample=sample):
            # Its square has a second derivative even where the op is linear.
            results = op.op(x, *sample.args, **sample.kwargs)
            results = results if isinstance(results, tuple | list) else [results]
            return sum(y.square().sum() for y in results if y.requires_grad)

        def passes(own, sample=sample):
            return torch.autograd.gradgradcheck(own, sample.input, raise_exception=False)

        try:
            is_smooth = passes(function)
        except (RuntimeError, AttributeError):
            continue
        with warnings.catch_warnings(action="ignore"):
            assert not is_smooth or passes(Machine("cpu").capture(function, fullgraph=False))
        checked += is_smooth
    counts = Counts.since(before)
    if not checked or counts.not_replayed:
        pytest.skip("eager fails the check, or the entry cannot be replayed")
    assert counts.compiled_runs
