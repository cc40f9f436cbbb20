"""Backward passes through kiln.compile."""

import copy
import itertools

import kiln
import pytest
import torch
import torch.nn.functional as F
from harness import Counts, randn
from torch import nn
from torch.utils.checkpoint import checkpoint


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3))
        self.left, self.right = nn.Linear(8, 2), nn.Linear(8, 3)

    def forward(self, x):
        features = self.trunk(x)
        return self.left(features), self.right(features)


def follow(machine, steps, model=None):
    """Runs each step on a model and on its compiled twin, and gives what kiln.stats() gained."""
    eager = (model or TwoHeads()).to(machine.device)
    compiled, before = machine.capture(copy.deepcopy(eager), fullgraph=False), kiln.stats()
    for number, step in enumerate(steps):
        outcomes = []
        for own in (compiled, eager):
            torch.manual_seed(number)
            own.zero_grad()
            seen = step(own, torch.randn(6, 5, device=machine.device, requires_grad=True))
            draw = torch.rand(2, device=machine.device)
            outcomes.append((seen, [p.grad for p in own.parameters()], list(own.buffers()), draw))
        torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)
    return Counts.since(before)


def left(model, x):
    model(x)[0].square().sum().backward()
    return x.grad


def both(model, x):
    sum(result.sin().sum() for result in model(x)).backward()


def only_the_input(model, x):
    return torch.autograd.grad(model(x)[0].square().sum(), x)


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x)[1].square().sum(), x, create_graph=True)
    slope.square().sum().backward()


def twice(model, x):
    first, second = model(x)
    first.sum().backward(retain_graph=True)
    second.sum().backward()


def batched(model, x):
    seeds = torch.ones(4, 6, 2, device=x.device).cumsum(0)
    return torch.autograd.grad(model(x)[0], x, seeds, is_grads_batched=True)


def test_unused_results_give_no_gradients(machine):
    counts = follow(machine, [left] * 4)
    assert (counts.programs, counts.eager_runs, counts.compiled_runs) == (2, 1, 6)


@pytest.mark.parametrize("other", [both, twice])
def test_another_backward_is_learnt(machine, other):
    counts = follow(machine, [left, left, other, other, left, other])
    assert counts.eager_runs == 2


def test_fewer_gradients_come_from_the_same_program(machine):
    assert follow(machine, [left, only_the_input, left]).eager_runs == 1
    assert follow(machine, [only_the_input, only_the_input, left, left]).eager_runs == 2


@pytest.mark.parametrize("steps", [[penalty] * 3, [left, left, penalty, left, penalty]])
def test_double_backward(real_machine, steps):
    assert not follow(real_machine, steps).not_replayed


def test_batched_gradients(real_machine):
    model = TwoHeads()
    model.trunk = nn.Linear(5, 8)
    assert follow(real_machine, [left, left, batched, left], model).compiled_runs >= 4


def test_a_second_backward_needs_retain_graph():
    compiled, x = kiln.compile(lambda y: y.exp().sum()), randn(3, grad=True)
    for _ in range(2):
        result = compiled(x)
        result.backward()
        with pytest.raises(RuntimeError, match="second time"):
            result.backward()


def test_results_of_separate_graphs_go_back_separately():
    compiled, x = kiln.compile(lambda y: (y.exp().sum(), y.sin().sum())), randn(3, grad=True)
    for _ in range(4):
        x.grad = None
        for result in compiled(x):
            result.backward()
        torch.testing.assert_close(x.grad, x.exp() + x.cos())


def test_hooks_fire_as_in_eager(real_machine):
    def hooked(step):
        def run(model, x):
            fired, weight = [], model.trunk[0].weight
            hooks = (
                weight.register_hook(lambda g: (fired.append(1), g * 2)[1]),
                weight.register_post_accumulate_grad_hook(lambda p: fired.append(2)),
                model.right.bias.register_hook(lambda g: (fired.append(3), g * 3)[1]),
            )
            step(model, x)
            for hook in hooks:
                hook.remove()
            return sorted(fired)

        return run

    assert (
        follow(real_machine, map(hooked, [both, both, both, twice, left, left])).compiled_runs >= 4
    )


def test_many_forwards_before_one_backward(machine):
    def unrolled(cell, x):
        state = torch.zeros(6, 4, device=x.device)
        for _ in range(7):
            state = cell(x, state)
        state.sum().backward()
        return x.grad

    counts = follow(machine, [unrolled] * 3, nn.RNNCell(5, 4))
    assert counts.eager_runs == 7 and counts.compiled_runs == 28


def test_calls_that_never_go_back_get_compiled(machine):
    counts = follow(machine, [lambda model, x: [y.detach() for y in model(x)]] * 4 + [left] * 2)
    assert (counts.eager_runs, counts.compiled_runs) == (2, 6)


def test_what_eager_did_not_save_may_change_before_the_backward(machine):
    def function(x, weight):
        return (x * 2 + weight).sin() + 1, x + weight

    def gradient(function):
        x, weight = machine.place((torch.ones(9), torch.arange(9.0).requires_grad_()))
        first, second = function(x, weight)
        x.zero_()
        return torch.autograd.grad((first.mul_(2) + second.relu_()).sum(), weight)

    compiled = machine.capture(function)
    for _ in range(3):
        torch.testing.assert_close(gradient(compiled), gradient(function))


def test_what_eager_saved_may_not():
    compiled, x = kiln.compile(lambda y: (y @ y).view(-1).exp()), randn(3, 3, grad=True)
    compiled(x).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        compiled(x).add_(1).sum().backward()


def test_gradients_do_not_share_memory(machine):
    compiled, (a, b) = (
        machine.capture(lambda x, y: (x + y).sin().sum()),
        machine.place([randn(4, grad=True) for _ in "ab"]),
    )
    for _ in range(3):
        a.grad = b.grad = None
        compiled(a, b).backward()
        a.grad.zero_()
        assert b.grad.any()


def saved_bytes(compiled, *args):
    for _ in range(2):  # The first checkpoint of a process changes PyTorch's own state.
        compiled(*args).sum().backward()
    result = compiled(*args)
    saved = result.grad_fn.saved_tensors
    return sum(x.nbytes for x in saved if not any(x is given for given in args))


def test_the_cut_saves_only_what_is_dear_to_recompute(machine):
    x, weight = machine.place((randn(256, 256, grad=True), randn(256, 256, grad=True)))
    assert saved_bytes(machine.capture(lambda y: y.cos().cos().cos()), x) == 0
    assert (
        saved_bytes(machine.capture(lambda y, w: (y @ w).sin().sigmoid() * 2), x, weight)
        == x.nbytes
    )
    # The bfloat16 logits and two numbers a row, where eager keeps float32 log-probabilities.
    loss = machine.capture(lambda y, w: (y @ w).float().log_softmax(1).square().sum())
    narrow = [t.detach().bfloat16().requires_grad_() for t in (x, weight)]
    assert saved_bytes(loss, *narrow) <= x.nbytes // 2 + 2048


def test_a_residual_stream_is_saved_now_and_then_and_not_summed_anew(machine):
    def stream(x, weight):
        states = []
        for _ in range(8):
            x = x + F.layer_norm(x, (64,)) @ weight
            states.append(x.detach())
        return x.sin(), states

    args = machine.place((randn(512, 64, grad=True), randn(64, 64, grad=True)))
    compiled = machine.capture(lambda *given: stream(*given)[0])
    compiled(*args).sum().backward()
    result = compiled(*args)
    saved = [x for x in result.grad_fn.saved_tensors if x.shape == (512, 64)]
    is_saved = [any(torch.allclose(x, y, atol=1e-2) for y in saved) for x in stream(*args)[1]]
    assert all(map(any, itertools.pairwise(is_saved[:-1])))


def test_what_the_user_checkpointed_is_not_saved(machine):
    def block(y, w):
        return F.dropout(F.layer_norm(y, (64,)) @ w, 0.2).tanh() @ w

    x, weight = machine.place((randn(512, 64, grad=True), randn(64, 64, grad=True)))
    plain = saved_bytes(machine.capture(block), x, weight)
    compiled = machine.capture(lambda y, w: checkpoint(block, y, w, use_reentrant=False))
    assert saved_bytes(compiled, x, weight) < x.nbytes / 8 < plain


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_inside_and_around(real_machine, reentrant, inside):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(5, 5), nn.Dropout(0.4), nn.Linear(5, 5), nn.Dropout(0.2)
            )

        def forward(self, x):
            return checkpoint(self.layers, x, use_reentrant=reentrant) if inside else self.layers(x)

    def step(model, x):
        result = model(x) if inside else checkpoint(model, x, use_reentrant=reentrant)
        result.square().sum().backward()
        return x.grad

    # The reentrant kind is found out by one recording, and rewritten in the next.
    counts = follow(real_machine, [step] * (6 if reentrant and inside else 4), Block())
    assert counts.compiled_runs >= 4


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_whole_step_is_one_program(machine, accumulates):
    def train(compile_):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.Linear(8, 1)).to(machine.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

        @compile_
        def step(x):
            optimizer.zero_grad(set_to_none=not accumulates)
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        losses = [step(torch.randn(6, 5, device=machine.device)) for _ in range(7)]
        return losses, [(p, p.grad) for p in model.parameters()]

    before = kiln.stats()
    torch.testing.assert_close(train(machine.capture), train(lambda f: f))
    counts = Counts.since(before)
    assert counts.programs == 1 and counts.compiled_runs >= 4
