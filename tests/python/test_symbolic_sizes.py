"""Sizes and numbers that change are recorded once more, as symbols."""

import copy
import json
import math
import threading
import warnings

import kiln
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, randn, run_python
from sequences import SIZES, check
from torch import nn
from torch.utils.checkpoint import checkpoint


def over_sizes(function, device="cpu"):
    def program(compile_):
        compiled = compile_(function)
        for size in SIZES:
            yield compiled(randn(size, 4).to(device))

    return program


with warnings.catch_warnings(action="ignore"):

    @torch.jit._script.script
    def scripted(x, width: int):
        return x.expand([x.size(0), width]).sin() * x.size(0)


# The first call's sizes have a program of their own.
ONE_PROGRAM = {
    "TorchScript": lambda x: scripted(x[:, :1], 3),
    "arithmetic": lambda x: (x.sin() * x.shape[0] + 1, x.shape[0] * 2 + 1, x.shape[0] / 2),
    "shape": lambda x: (x + 1, x.shape, x.numel(), -x.size(0) // 3, x.size(0) % 4),
    "views": lambda x: (x[1:], x[-1], x.t(), x.view(-1)[::2] * 2, x[:, None].expand(-1, 3, 4) + 1),
    "len": lambda x: x.new_zeros(len(x)) + torch.arange(len(x), device=x.device),
    "type": lambda x: (x * (2 if type(x.shape[0]) is int else 3), type(x.shape[0])),
    "isinstance": lambda x: x * isinstance(x.shape[0], int) + isinstance(x.shape[0] / 2, float),
    "math": lambda x: x / math.sqrt(x.shape[0]) + math.ceil(x.shape[0] / 3) + max(x.shape[0], 8),
    "sum of sizes": lambda x: x.new_ones(torch.sym_sum([x.shape[0], 3, x.numel()])),
    "copied size": lambda x: x + copy.deepcopy(x.shape[0]),
    "as a tensor": lambda x: (
        x * torch.tensor(x.shape[0]) + torch.as_tensor([x.shape[0] / 2]).item()
    ),
    "square": lambda x: (x @ x.T).tril().softmax(1) @ x,
    "joined": lambda x: torch.cat([x, x[1:], F.pad(x, (0, 0, 1, 2))]).cumsum(0),
    "written": lambda x: x.clone().index_fill_(1, x.new_ones(1).long(), 2)[2:].mul_(3),
    "written argument": lambda x: x[1:-1].add_(1),
    "reshaped in place": lambda x: (x * 2).t_().unsqueeze_(0),
    "resampled": lambda x: F.max_pool1d(F.interpolate(x.T[None], scale_factor=2.0), 2),
}


@pytest.mark.parametrize("name", ONE_PROGRAM)
def test_one_program_serves_every_size(machine, name):
    counts = check(over_sizes(ONE_PROGRAM[name], machine.device), machine.capture)
    assert counts.programs <= 2 and counts.eager_runs == 2, counts
    assert not counts.unexpected_fallbacks(machine)


def test_tensors_inside_tuples_vary_too():
    def program(compile_):
        compiled = compile_(lambda pairs: [a.sin() + b for a, b in pairs])
        for size in SIZES:
            yield compiled(((randn(size), randn(size)), (randn(size, 2), randn(2))))

    assert check(program, kiln.compile(fullgraph=True)).eager_runs == 2


def test_a_tuple_that_is_also_reached_another_way_keeps_its_sizes():
    held = threading.local()

    def program(compile_):
        compiled = compile_(lambda pair: pair[0] * held.pair[0].shape[0])
        for size in SIZES[:5]:
            held.pair = (randn(size),)
            yield compiled(held.pair)
            yield compiled(held.pair)

    assert check(program).compiled_runs


def caught(risky):
    def function(x):
        try:
            return x * risky(x)
        except Exception:
            return x * 0

    return function


PINNED = {
    "json": lambda x: (x + 1, json.dumps({"rows": x.shape[0]})),
    "range": lambda x: sum(x[k] for k in range(x.shape[0])),
    "deepcopy": lambda x: copy.deepcopy(x) + 1,
    "text": lambda x: (x + 1, f"{x.shape[0]:03} {x.shape} {x.shape[0] / 2}"),
    "key": lambda x: x * {5: 1, 9: 2}.get(x.shape[0], 3),
    "numpy": lambda x: x * float(np.sqrt(x.shape[0]) + np.array([x.shape[0]]).sum()),
    "tolist": lambda x: x * len(x.long().tolist()),
    "int's methods": lambda x: x * x.shape[0].bit_length(),
    "huge": lambda x: x * (x.shape[0] * 6364136223846793005 * x.shape[0] % 97),
    "caught json": caught(lambda x: len(json.dumps(x.shape[0]))),
    "caught bytes": caught(lambda x: x.nbytes),
}


@pytest.mark.parametrize("name", PINNED)
def test_code_that_needs_a_plain_number_gets_one(name):
    assert check(over_sizes(PINNED[name])).programs <= 1


def test_each_side_of_a_branch_has_a_program():
    counts = check(over_sizes(lambda x: x.exp() if x.shape[0] > 8 else x.neg()))
    assert (counts.programs, counts.eager_runs) == (3, 3)


def test_sizes_0_and_1_are_variants_of_their_own():
    def program(compile_):
        compiled = compile_(lambda x, y: (x + y).squeeze().softmax(0) if len(x) else x.sum())
        for rows, others in [(3, 3), (4, 4), (5, 5), (1, 5), (5, 1), (0, 0), (1, 1), (6, 6)] * 2:
            yield compiled(randn(rows, 2), randn(others, 2))

    assert check(program).eager_runs <= 6


def test_sizes_that_eager_rejects_raise_its_error():
    compiled = kiln.compile(lambda x, y: x @ y + x.view(-1, 2).sum(), dynamic=True)
    for size in (4, 6):
        compiled(randn(3, size), randn(size, 5))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled(randn(3, 4), randn(6, 5))
    with pytest.raises(RuntimeError, match="invalid for input of size 15"):
        compiled(randn(3, 5), randn(5, 5))


def test_gaps_between_rows_may_vary(machine):
    def program(compile_):
        compiled = compile_(lambda x: x.softmax(1))
        for size in SIZES:
            yield compiled(randn(3, 2 * size + 3).to(machine.device)[:, :size])

    assert check(program, machine.capture).programs == 2


@pytest.mark.parametrize(
    ("dynamic", "programs", "recordings"), [(None, 2, 2), (True, 1, 1), (False, 7, 7)]
)
def test_dynamic(dynamic, programs, recordings):
    compiled, before = kiln.compile(lambda x: x.softmax(0), dynamic=dynamic), kiln.stats()
    for size in [*range(3, 10)] * 2:
        x = randn(size)
        torch.testing.assert_close(compiled(x), x.softmax(0))
        assert not vars(x)
    counts = Counts.since(before)
    assert (counts.programs, counts.eager_runs) == (programs, recordings)


def test_a_marked_size_is_a_symbol_at_once():
    compiled, before = kiln.compile(lambda x: x.softmax(0)), kiln.stats()
    for size in (3, 4, 5):
        x = randn(size, 2)
        if size == 3:
            torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x), x.softmax(0))
    assert Counts.since(before).eager_runs == 1


def test_numbers_among_the_arguments(machine):
    def program(compile_):
        compiled = compile_(lambda x, rate, k: (x * rate + x[:, k : k + 1], rate * 2 - k, 0.9**k))
        for size in SIZES:
            yield compiled(randn(40, 40).to(machine.device), size / 10, size)

    assert check(program, machine.capture).programs == 2


def test_pythons_own_errors_are_raised():
    compiled = kiln.compile(lambda x, a: x * math.log(a) / (a - 4))
    for a in (1.0, 2.0, 3.0):
        compiled(randn(2), a)
    with pytest.raises(ZeroDivisionError):
        kiln.compile(lambda x, a: x * (1 / a), dynamic=True)(randn(2), 0.0)
    with pytest.raises(ValueError, match=r"domain|positive"):
        compiled(randn(2), -1.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x[:, 0] > 0].mean(0),
        lambda x: x[x > 0] * len(x.relu().nonzero()),
        lambda x: (x / x.abs().max().item(), x.sum().item() + 1),
        lambda x: x.long().unique().float().softmax(0),
    ],
)
def test_sizes_and_numbers_from_data(real_machine, function):
    def program(compile_):
        compiled = compile_(function)
        for _ in range(8):
            yield compiled(randn(40, 4).to(real_machine.device) * 5)

    counts = check(program, real_machine.capture)
    assert (counts.programs, counts.eager_runs) == (1, 2), counts


def block():
    layers = nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(8)
    return nn.Sequential(*layers, nn.Linear(8, 4, bias=False))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training(real_machine, reentrant):
    def program(compile_):
        model = block().to(real_machine.device)
        inner = (
            model if reentrant is None else lambda x: checkpoint(model, x, use_reentrant=reentrant)
        )
        compiled = compile_(lambda x: inner(x.sin())[:, 1:] * 2)
        for size in SIZES:
            x = randn(2, size, 4).to(real_machine.device).requires_grad_()
            y = compiled(x * 2)
            y.square().mean().backward()
            yield y, x.grad, [p.grad for p in model.parameters()]

    counts = check(program, real_machine.capture)
    assert counts.programs == 2 and counts.compiled_runs >= 14, counts


def test_a_function_inside_checkpointing():
    def program(compile_):
        model = block()
        compiled = compile_(model)
        for size in SIZES * 2:
            x = randn(2, size, 4, grad=True)
            checkpoint(compiled, x, use_reentrant=size % 2 == 0).square().mean().backward()
            yield x.grad, [p.grad for p in model.parameters()]

    assert check(program).compiled_runs >= 30


def test_images(machine):
    def program(compile_):
        layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).to(machine.device)
        compiled = compile_(model)
        for size in SIZES[:6]:
            y = compiled(randn(2, 3, size + 10, 2 * size + 9).to(machine.device))
            y.square().sum().backward()
            yield y, model[0].weight.grad, model[1].running_mean

    assert check(program, machine.capture).programs == 2


def test_every_kind_of_backward_goes_through_a_recorded_call():
    def program(compile_):
        layer = nn.Linear(4, 4)

        def function(x):
            hidden = layer(x).tanh() / x.shape[0]
            return hidden, (hidden * hidden).mean(0).view(2, 2)

        for size in SIZES[:3]:
            x = randn(size, 4, grad=True)
            hidden, y = (
                compile_(function, dynamic=True)(x) if compile_ is kiln.compile else function(x)
            )
            hidden.retain_grad()
            y.sum().backward(retain_graph=True)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            slope.square().sum().backward()
            yield hidden.grad, slope, x.grad, layer.weight.grad

    assert check(program).eager_runs == 3


def test_another_thread_finds_a_plain_argument():
    x, seen, is_done = randn(7, 4), [], threading.Event()

    def look():
        while not is_done.is_set():
            try:
                seen.append(type(x.shape[0]) is int and len((x + 1).tolist()) == 7)
            except RuntimeError:
                seen.append(False)

    thread, model = (
        threading.Thread(target=look),
        nn.Sequential(*(block() for _ in range(8))).eval(),
    )
    thread.start()
    try:
        actual = kiln.compile(model, dynamic=True)(x)
    finally:
        is_done.set()
        thread.join()
    torch.testing.assert_close(actual, model(x))
    assert seen and all(seen)


def test_a_call_that_starts_again_has_its_effects_once():
    def program(compile_):
        total, log, counts = torch.zeros(4), [0], {"calls": 0}

        def function(x):
            total.add_(x.sum(0) + torch.rand(4))
            counts["calls"] += 1
            log.append(counts["calls"])
            return json.dumps(x.shape[0])

        compiled = compile_(function)
        for size in SIZES:
            yield compiled(randn(size, 4)), total, log, counts

    check(program)


def test_recordings_that_never_pay_stop():
    compiled, before = kiln.compile(PINNED["range"]), kiln.stats()
    with pytest.warns(UserWarning, match="exact value") as warned:
        for size in range(2, 40):
            compiled(randn(size))
    recordings = [x for x in compiled._making.journal.events if "recorded again" in x.what]
    assert len(warned) == 1 and len(recordings) < 10 and Counts.since(before).programs == 1


def test_no_size_starts_dynamo():
    done = run_python("""
        import sys, kiln, torch
        layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        model = kiln.compile(layer)
        for size in range(3, 7):
            model(torch.ones(2, size, 8)).sum().backward()
        print(kiln.stats()["compiled_runs"], "torch._dynamo" in sys.modules)
    """)
    assert done.stdout.split() == ["4", "False"], done.stderr


@pytest.mark.parametrize("changes_between_passes", [False, True])
def test_state_that_a_backward_reads_is_guarded_at_any_size(changes_between_passes):
    def gradients(compile_):
        settings = {"scale": 2.0}

        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.sin()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * settings["scale"]

        function, found = compile_(lambda x: Scaled.apply(x * 3).sum()), []
        for step in range(12):
            x = torch.linspace(0, 1, 3 + step, requires_grad=True)
            if not changes_between_passes:
                settings["scale"] = 2.0 + step // 6
            result = function(x)
            settings["scale"] = 2.0 + step // 6
            found += torch.autograd.grad(result, x)
        return found

    before = kiln.stats()
    torch.testing.assert_close(gradients(kiln.compile), gradients(lambda function: function))
    assert Counts.since(before).compiled_runs >= 4


def test_a_write_to_an_argument_joins_its_history():
    def program(compile_):
        compiled = compile_(lambda x: x.mul_(3).sin())
        for size in SIZES[:4]:
            leaf = randn(size, 2, grad=True)
            x = leaf * 2
            (compiled(x) + x).sum().backward()
            yield leaf.grad

    check(program, kiln.compile(dynamic=True))
