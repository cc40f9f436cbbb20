"""Dynamo's graphs are recorded, whole or in pieces, and so give eager's answer at any size."""

import functools

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, Machine, line_with, randn, run_python
from sequences import SIZES, check
from torch import nn
from torch.utils import checkpoint as checkpointing

DYNAMIC = functools.partial(torch.compile, backend="kiln", dynamic=True, fullgraph=True)


def test_a_draw_that_nothing_uses_still_advances_the_generator():
    def noisy(x):
        torch.rand_like(x)
        return x + torch.rand_like(x)

    def program(compile_):
        compiled = compile_(noisy)
        yield from (compiled(randn(size)) for size in SIZES)

    assert check(program, DYNAMIC).compiled_runs == len(SIZES) - 1


def test_an_unused_result_leaves_a_gradient_absent():
    def program(compile_):
        used, unused = nn.Linear(3, 2), nn.Linear(3, 2)
        compiled = compile_(lambda x: (used(x), unused(x)))
        for size in SIZES:
            compiled(randn(size, 3))[0].sum().backward()
            yield used.weight.grad, unused.weight.grad

    assert check(program, DYNAMIC).compiled_runs == 2 * (len(SIZES) - 1)


def test_a_second_derivative():
    def program(compile_):
        compiled = compile_(lambda x: (x.sin() * x).sum())
        for k, size in enumerate(SIZES[:5]):
            x = randn(size, grad=True)
            [slope] = torch.autograd.grad(compiled(x), x, create_graph=k >= 3)
            yield torch.autograd.grad(slope.square().sum(), x) if k >= 3 else slope

    assert check(program, DYNAMIC).compiled_runs >= 5


def test_sizes_that_are_equal_only_at_first_need_no_second_recording():
    def program(compile_):
        compiled = compile_(lambda x, y: x.sum(0) * len(y) + y.mean(0))
        for k, size in enumerate(SIZES):
            x, y = randn(size, 3), randn(size + k, 3)
            for tensor in (x, y):
                torch._dynamo.mark_dynamic(tensor, 0)
            yield compiled(x, y)

    counts = check(program, functools.partial(torch.compile, backend="kiln"))
    assert (counts.programs, counts.eager_runs) == (1, 1)


def test_numbers_that_change():
    def program(compile_):
        compiled = compile_(lambda x, count, scale: x[:count] * scale / len(x) ** 0.5)
        yield from (compiled(randn(size), size // 2, 1 / size) for size in SIZES)

    counts = check(program, DYNAMIC)
    assert (counts.programs, counts.eager_runs) == (1, 1)


def test_a_setting_holds_for_the_ops_inside_it():
    def attend(q):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q)

    Machine("cpu").check(attend, randn(1, 2, 5, 8, grad=True), tolerance=1e-4)


def test_selective_checkpointing_repeats_its_draws(machine):
    contexts = functools.partial(
        checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )

    def block(x):
        return F.dropout((x @ x).tanh(), 0.5).sin()

    def function(x):
        return checkpointing.checkpoint(block, x, use_reentrant=False, context_fn=contexts)

    compiled, before = machine.compile(function), kiln.stats()
    for seed in range(3):
        gradients = []
        for own in (compiled, function):
            torch.manual_seed(seed)
            [x] = machine.place([randn(6, 6, grad=True)])
            gradients.append(torch.autograd.grad(own(x).sum(), x))
        torch.testing.assert_close(*gradients)
    assert Counts.since(before).compiled_runs == 4


def test_a_nested_region_is_part_of_the_program(machine):
    layer = torch.compiler.nested_compile_region(lambda x: (x * 2).tanh())
    machine.check(lambda x: layer(layer(x) + 1), randn(9), kernels=1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_tracked_write_to_an_input_is_cut_out(dynamic):
    def function(x, weight):
        x.relu_()
        return (x @ weight).softmax(1)

    def program(compile_):
        compiled, weight = compile_(function), randn(3, 4, grad=True)
        for size in SIZES:
            leaf = randn(size if dynamic else 5, 3, grad=True)
            x = leaf * 2
            (compiled(x, weight).square().sum() + x.sum()).backward()
            yield x, leaf.grad, weight.grad

    counts = check(program, functools.partial(torch.compile, backend="kiln", dynamic=dynamic))
    assert counts.compiled_runs == 2 * (len(SIZES) - 2) and not counts.not_replayed, counts
    assert counts.fallbacks == {"python.relu_": 1}


def test_autocast_around_a_cut_holds_for_each_piece():
    def function(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ weight
            y = torch.cond(y.sum() > 0, torch.neg, torch.abs, (y,))
            y = y.float() @ weight
        return y, x @ weight

    def program(compile_):
        compiled = compile_(function)
        for shift in (2, 2, -2, -2, 2, -2):
            narrow, wide = compiled(torch.full((4, 4), shift * 1.0), torch.ones(4, 4))
            yield narrow, str(narrow.dtype), wide, str(wide.dtype)

    counts = check(program, functools.partial(torch.compile, backend="kiln"))
    assert counts.compiled_runs >= 16 and not counts.not_replayed, counts


def test_a_graph_that_cannot_be_replayed_says_so_once():
    scale = torch.ones(3)

    @torch.compiler.allow_in_graph
    def hidden(x):
        return x * x.new_tensor(2.0).requires_grad_(), x.new_ones(3, requires_grad=True)

    def function(x):
        return hidden(x + scale)  # graph

    compiled, before = torch.compile(function, backend="kiln"), kiln.stats()
    with pytest.warns(UserWarning, match="new leaf") as warned:
        for _ in range(4):
            torch.testing.assert_close(compiled(scale), function(scale))
    assert len(warned) == 1 and line_with("graph") in str(warned[0].message)
    assert (Counts.since(before).eager_runs, Counts.since(before).compiled_runs) == (4, 0)


def test_no_graph_goes_through_aot_autograd():
    done = run_python("""
        import kiln, torch
        from torch._dynamo.utils import counters
        compiled = torch.compile(lambda x: x.softmax(0), backend="kiln")
        for size in range(3, 9):
            compiled(torch.ones(size, requires_grad=True)).sum().backward()
        print(kiln.stats()["compiled_runs"], sum(counters["aot_autograd"].values()))
    """)
    assert done.stdout.split() == ["8", "0"], done.stderr
