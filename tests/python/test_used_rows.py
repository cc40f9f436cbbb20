"""Products and row-wise work of which only a few rows are read."""

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Machine, randn

WIDTH = 32


def block(x, up, down, bias):
    return F.layer_norm(x + F.linear(F.gelu(F.linear(x, up)), down, bias), (WIDTH,))


def operands(*rows, grad=False):
    return randn(*rows, WIDTH, grad=grad), randn(48, WIDTH) / 6, randn(WIDTH, 48) / 6, randn(WIDTH)


def operations(function, args):
    report = kiln.explain(Machine("cpu").capture(function))(*args)
    return sum(step.operations for step in report.programs[0].steps)


PICKS = {
    "last": lambda y: y[:, -1:] * 2,
    "first": lambda y: y[:, 0].tanh(),
    "some": lambda y: y[1:, 3:30:4, 5:21:2] + 1,
    "turned": lambda y: y[:, 7:10].transpose(0, 1).exp(),
    "multiplied": lambda y: y[:, 0] @ y.new_ones(WIDTH, 5),
    "as the right factor": lambda y: y.new_ones(5, 3) @ y[:, 0],
}


@pytest.mark.parametrize("pick", PICKS)
def test_only_the_picked_rows_are_computed(machine, pick):
    def function(*args):
        return PICKS[pick](block(*args))

    args = operands(3, 40)
    machine.check(function, *args, route="capture", tolerance=1e-4)
    assert operations(function, args) < operations(block, args) / 4


WHOLE = {
    "returned too": lambda y: (y[:, 0] + 1, y),
    "returned as a view": lambda y: y[:, -1],
    "summed too": lambda y: y[:, 0] + y.sum(1),
    "picked after mixing": lambda y: y.cumsum(1)[:, -1] + 1,
    "a column": lambda y: y[..., 0] + 1,
    "picked twice": lambda y: y[:, 0] * y[:, -1],
    "in a batch of products": lambda y: y[:, :2] @ y[:, :2].mT,
}


@pytest.mark.parametrize("use", WHOLE)
def test_other_uses_still_see_every_row(machine, use):
    machine.check(
        lambda *args: WHOLE[use](block(*args)), *operands(3, 40), route="capture", tolerance=1e-4
    )


def test_the_picked_rows_move_with_the_sizes(machine):
    calls = [operands(*rows) for rows in ((3, 40), (2, 7), (5, 2), (2, 91))]
    counts = machine.check_calls(
        lambda *args: block(*args)[:, -1] + 1, calls, dynamic=True, route="capture", tolerance=1e-4
    )
    assert counts.programs == 1


def test_a_row_that_data_picks(machine):
    def function(place, *args):
        return block(*args).narrow(1, place.item(), 1) + 1

    calls = [(torch.tensor(place), *operands(3, 40)) for place in (4, 4, 17)]
    machine.check_calls(function, calls, route="capture", tolerance=1e-4)


def test_gradients_reach_the_picked_rows(machine):
    args = operands(3, 40, grad=True)
    machine.check(lambda *args: block(*args)[:, 0] + 1, *args, route="capture", tolerance=1e-4)
