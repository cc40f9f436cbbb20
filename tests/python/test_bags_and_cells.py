"""Bags of embeddings and recurrent cells are Kiln's own, forward and backward."""

import functools

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, randn

TABLE = 30


def ragged(items=40):
    offsets = torch.tensor([0, 0, 3, 4, 4, items // 2, items])
    return torch.randint(TABLE, (items,)), offsets


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_bags(machine, mode, padding, dtype):
    def both(table, matrix, indices, offsets):
        bag = functools.partial(F.embedding_bag, mode=mode, padding_idx=padding)
        return bag(matrix, table), bag(indices, table, offsets)

    indices = (x.to(dtype) for x in (torch.randint(4, (9, 3)), *ragged()))
    machine.check(both, randn(TABLE, 12, grad=True), *indices, route="capture")


def test_bags_with_a_weight_for_each_item_at_any_size(machine):
    def weighted(table, indices, offsets, weights):
        return F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)

    table = randn(TABLE, 12, grad=True)
    calls = [(table, *ragged(items), randn(items, grad=True)) for items in (40, 18, 77)]
    assert machine.check_calls(weighted, calls, route="capture", dynamic=True).programs == 2


def test_bags_that_are_alike_take_one_kernel(machine):
    bag = functools.partial(F.embedding_bag, mode="sum")
    machine.check(bag, torch.randint(TABLE, (9, 5)), randn(TABLE, 12), kernels=1, route="capture")


def lstm_step(inward, around, cell, first=0, second=0):
    gates = inward + around + first + second
    admit, keep, _, show = gates.sigmoid().chunk(4, 1)
    news = gates.chunk(4, 1)[2].tanh()
    cell = keep * cell + admit * news
    return show * cell.tanh(), cell, torch.cat([admit, keep, news, show], 1)


def gru_step(inward, around, hidden, first=0, second=0):
    inward, around = inward + first, around + second
    reset, keep, _ = (inward + around).sigmoid().chunk(3, 1)
    fed_back = around.chunk(3, 1)[2]
    news = (inward.chunk(3, 1)[2] + reset * fed_back).tanh()
    return news + keep * (hidden - news), torch.cat([reset, keep, news, hidden, fed_back], 1)


def lstm_shapes(of_hidden, of_cell, cell, _, saved, has_bias):
    return torch.zeros_like(saved), torch.zeros_like(cell), saved.new_zeros(saved.size(1))


def gru_shapes(gradient, saved, has_bias):
    gates = gradient.repeat(1, 3)
    return gates, gates.clone(), gradient.clone(), gates[0].clone(), gates[0].clone()


@pytest.mark.own_process
@pytest.mark.parametrize(
    ("name", "step", "gates", "backward", "shapes"),
    [
        ("_thnn_fused_lstm_cell", lstm_step, 4, "_backward_impl", lstm_shapes),
        ("_thnn_fused_gru_cell", gru_step, 3, "_backward", gru_shapes),
    ],
)
def test_fused_cells_against_their_formulas(machine, name, step, gates, backward, shapes):
    """Only a GPU has these ops. Elsewhere they get kernels that serve to record the call."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, step, "CPU")
    library.impl(name + backward, shapes, "CPU")

    def results(function, args):
        states = function(*args)[:-1]
        seeds = [state.detach().cos() for state in states]
        return states, torch.autograd.grad(states, args, seeds)

    sizes = [(5, 7 * gates), (5, 7 * gates), (5, 7), (7 * gates,), (7 * gates,)]
    args = machine.place([randn(*size, grad=True) for size in sizes])
    op = getattr(torch.ops.aten, name).default
    compiled = machine.capture(lambda *args: (*op(*args)[:-1], None))
    results(compiled, args)
    before = kiln.stats()
    torch.testing.assert_close(results(compiled, args), results(step, args))
    counts = Counts.since(before)
    assert counts.compiled_runs == 2 and not counts.fallbacks


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell, torch.nn.RNNCell])
@pytest.mark.parametrize("has_bias", [True, False])
def test_cells_in_a_loop(machine, kind, has_bias):
    cell = kind(6, 10, bias=has_bias).to(machine.device)

    def unrolled(x):
        state = None
        for step in x:
            state = cell(step, state)
        return state

    machine.check(unrolled, randn(3, 4, 6, grad=True), route="capture")
