"""The results of a replayed call have eager's autograd graph and eager's identities."""

import contextvars
import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import kiln
import pytest
import torch
from harness import Counts, randn
from torch import nn
from torch.utils.checkpoint import checkpoint


class Stages(nn.Module):
    """Three levels of results, with an edge that skips one, and a result to the side."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.side = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        low = self.first(x).tanh()
        middle = self.second(low) * low
        return low, middle, (middle.square() + low).sum(), self.side(x).sin()


def plain(results, seen):
    results[2].backward()


def all_at_once(results, seen):
    sum(result.cos().sum() for result in results).backward()


def hook_on(k, others=False):
    def use(results, seen):
        results[k].register_hook(lambda g: (seen.append(g.clone()), g.clamp(-0.3, 0.3) * 5)[1])
        (results[2] + others * results[k].sum() if others else results[2]).backward()

    return use


def retained(results, seen):
    for result in results:
        result.retain_grad()
    (results[2] + results[0].sum()).backward()
    seen += [result.grad for result in results]


def asked_for(results, seen):
    seen += torch.autograd.grad(results[2], results[:2], retain_graph=True)
    seen += torch.autograd.grad(results[3].sum(), results[0], allow_unused=True)


def hook_on_the_node(results, seen):
    slot = results[1].output_nr
    results[1].grad_fn.register_prehook(lambda grads: seen.append(grads[slot].clone()))
    results[2].backward()


def removed_hook(results, seen):
    results[0].register_hook(lambda g: g * 9).remove()
    results[2].backward()


def one_after_another(results, seen):
    results[3].sum().backward()
    results[2].backward()
    with pytest.raises(RuntimeError, match="second time"):
        results[0].sum().backward()


USES = {
    "plain": plain,
    "all at once": all_at_once,
    "hook on the lowest": hook_on(0),
    "hook in the middle": hook_on(1),
    "hook and a gradient of its own": hook_on(0, others=True),
    "hook on an unused result": hook_on(3),
    "retained": retained,
    "asked for": asked_for,
    "hook on the node": hook_on_the_node,
    "removed hook": removed_hook,
    "one after another": one_after_another,
}


def follow(machine, uses):
    """Gives what kiln.stats() gained in the last of them."""
    eager = Stages().to(machine.device)
    compiled = machine.capture(copy.deepcopy(eager))
    for use in uses:
        x, outcomes, before = randn(3, 4).to(machine.device), [], kiln.stats()
        for model in (compiled, eager):
            model.zero_grad()
            USES[use](model(x), seen := [])
            outcomes.append((seen, [p.grad for p in model.parameters()]))
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    return Counts.since(before)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("use", USES)
def test_each_use_gives_eagers_gradients(real_machine, use, is_first):
    counts = follow(real_machine, ["plain"] * (2 - 2 * is_first) + [use] * 4)
    assert counts.compiled_runs and not counts.eager_runs, counts


@pytest.mark.parametrize("seed", range(3))
def test_uses_in_any_order(real_machine, seed):
    uses = random.Random(seed).choices(list(USES), k=5)
    assert follow(real_machine, uses * 2).compiled_runs


@pytest.mark.parametrize("use", ["plain", "all at once", "removed hook"])
def test_the_backward_stays_fused_while_nobody_watches(machine, use):
    assert follow(machine, [use] * 3).compiled_runs == 2


def agree(function, use, calls=5, **settings):
    compiled, before = kiln.compile(function, **settings), kiln.stats()
    for step in range(calls):
        outcomes = []
        for own in (compiled, function):
            torch.manual_seed(step)
            outcomes.append(use(own, step))
        torch.testing.assert_close(*outcomes)
    return Counts.since(before)


def test_an_argument_may_change_before_a_new_kind_of_backward():
    def use(function, step):
        x, shift = randn(3, grad=True), randn(3)
        result = function(x, shift)[step >= 3]
        shift.zero_()
        return torch.autograd.grad(result.sum(), x), shift

    assert agree(lambda x, shift: ((x + shift).sin(), (x - shift).exp()), use).compiled_runs == 7


def test_state_may_change_before_a_new_kind_of_backward():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())

    def use(function, step):
        options, x = {"scale": 2.0}, randn(4, 3, grad=True)
        model.train().requires_grad_()
        result = function(x, options)[step >= 3]
        model.eval().requires_grad_(False)
        options["scale"] = 7.0
        return torch.autograd.grad(result.sum(), x), options, model.training

    def function(x, options):
        return model(x).sin(), model(x).cos() * options["scale"]

    assert agree(function, use).compiled_runs == 7


def test_a_backward_on_another_thread_has_the_calls_own_state():
    local, variable = threading.local(), contextvars.ContextVar("shift", default=0.0)
    local.scale = 2.0
    variable.set(3.0)

    def use(function, step):
        x = randn(4, 3, grad=True)
        loss = function(x)[step >= 3].sum()
        with ThreadPoolExecutor(1) as pool:
            gradient = pool.submit(torch.autograd.grad, loss, x).result()
            assert pool.submit(lambda: (vars(local), variable.get())).result() == ({}, 0)
        return gradient

    def function(x):
        return x.sin(), (x * local.scale + variable.get()).cos()

    assert agree(function, use).compiled_runs >= 7


def test_a_saved_argument_may_not():
    compiled, x = kiln.compile(lambda y, z: (y.sin(), y * z)), randn(3, grad=True)
    for _ in range(2):
        compiled(x, randn(3))[0].sum().backward()
    result = compiled(x, scale := randn(3))[1]
    scale.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


def test_identities_of_results():
    def function(x):
        h = x * 2
        with torch.no_grad():
            window = x[1:]
        return h, h.detach(), h[:2], x.detach(), window, h.view(-1), h

    def use(function, step):
        x = randn(4, grad=True)
        results = function(x)
        owners = [x, *results]
        return [
            (
                [result is other for other in owners],
                [result._base is other for other in owners],
                [result.data_ptr() == other.data_ptr() for other in owners],
                (result.requires_grad, result.is_leaf),
            )
            for result in results
        ]

    assert agree(function, use, fullgraph=True).compiled_runs == 4


@pytest.mark.parametrize("is_inside", [True, False])
def test_inference_tensors_are_eagers(is_inside):
    def use(function, step):
        with torch.inference_mode(not is_inside):
            return [(y, y.is_inference()) for y in function(randn(3))]

    def function(x):
        with torch.inference_mode(is_inside):
            inner = x * 2
        return inner, x + 1

    assert agree(function, use, fullgraph=True).compiled_runs == 4


def test_a_view_may_be_written_to(real_machine):
    layer = nn.Linear(4, 4).to(real_machine.device)

    def use(function, step):
        x = randn(2, 3, 4).to(real_machine.device).requires_grad_()
        return torch.autograd.grad(function(x).relu_().sum(), x)

    assert agree(lambda x: layer(x), use).eager_runs == 1


def test_equal_blocks_inside_checkpointing_are_compiled(real_machine):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()) for _ in range(3)]
    blocks = [block.to(real_machine.device) for block in blocks]

    def use(function, step):
        x = y = randn(5, 4).to(real_machine.device).requires_grad_()
        for block in blocks:
            y = checkpoint(lambda z, b=block: function(b, z.sin()).exp(), y, use_reentrant=False)
        return torch.autograd.grad(y.sum(), [x, *(block[0].weight for block in blocks)])

    counts = agree(lambda block, x: block(x), use, fullgraph=True)
    assert counts.compiled_runs >= 30, counts
