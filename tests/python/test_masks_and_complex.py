"""Ops that a recording spells in other ops, so that they fuse."""

import pytest
import torch
from harness import randn
from sequences import SIZES, check

TURNS = torch.polar(torch.ones(40, 2), torch.arange(80.0).view(40, 2))


def turned(x, turns):
    pairs = torch.view_as_complex((x * 2).reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2) + 1


def doubled_where_positive(x):
    y, is_positive = x.sin(), x > 0
    y[is_positive] = y[is_positive] * 2
    return y


def with_a_mask_that_changes(x):
    is_kept = x[:, 0] > 0
    first = x[is_kept].sum(0)
    is_kept.logical_not_()
    return first - x[is_kept.clone()].sum(0) + x.detach()[is_kept].sum(0)


CASES = {
    "rotary from a table": (
        lambda x: turned(x, TURNS[: len(x)].to(x.device)),
        {"aten.view_as_real.default"},
    ),
    "rotary from angles": (
        lambda x: turned(x, torch.polar(torch.ones_like(x[:, :2]), x[:, 2:].detach()) * 1.5j),
        set(),
    ),
    "rows": (lambda x: x[x[:, 0] > -1].softmax(1).sum(0), {"aten.nonzero.default"}),
    "read and written": (doubled_where_positive, {"aten.nonzero.default"}),
}


def over_sizes(function, device):
    def program(compile_):
        compiled = compile_(function)
        for size in SIZES:
            x = randn(size, 4).to(device).requires_grad_()
            result = compiled(x)
            yield result, torch.autograd.grad(result.square().sum(), x)

    return program


@pytest.mark.parametrize("name", CASES)
def test_only_this_goes_to_pytorch(machine, name):
    function, fallbacks = CASES[name]
    counts = check(over_sizes(function, machine.device), machine.capture)
    assert set(counts.fallbacks) - {"aten._to_copy.default"} == fallbacks, counts
    assert counts.compiled_runs >= 12, counts


def test_positions_are_found_again_after_a_write():
    def program(compile_):
        compiled = compile_(with_a_mask_that_changes)
        for _ in range(8):
            yield compiled(randn(30, 4))

    assert check(program).compiled_runs >= 5


def test_a_conjugate_of_a_slice_keeps_strides_that_vary():
    def program(compile_):
        compiled = compile_(lambda z: z[:, :3].conj() * torch.view_as_real(z[:, 1:4])[..., 1])
        for size in SIZES:
            yield compiled(torch.randn(2, size + 4, dtype=torch.complex64))

    assert check(program).compiled_runs >= 5
