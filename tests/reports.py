"""Scenarios that public bug reports suggest. Each takes a compiler, and gives what it observes."""

import functools

import torch
from torch import nn

CALLS, CASES = 5, {}


def case(scenario):
    CASES[scenario.__name__] = scenario
    return scenario


def _leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def _copy(tensor):
    return None if tensor is None else tensor.detach().clone()


def _weights(module):
    return [_copy(t) for t in module.state_dict().values()]


class _TwoStage(nn.Module):
    """Returns its features, and the scores that it computes from them."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x):
        features = self.body(x).tanh()
        return features, self.head(features)


@case
def gradient_of_one_result_by_another(compile_):
    """Scores are differentiated with respect to the features returned beside them."""
    model, seen = compile_(_TwoStage()), []
    for step in range(CALLS):
        features, scores = model(torch.randn(3, 4))
        if step < 3:
            scores.sum().backward()
        else:
            seen.append(torch.autograd.grad(scores.sum(), features, allow_unused=True))
    return seen


@case
def retained_gradient_of_returned_features(compile_):
    """retain_grad on returned features keeps what flows back from the scores as well."""
    model, seen = compile_(_TwoStage()), []
    for _ in range(CALLS):
        features, scores = model(torch.randn(3, 4))
        features.retain_grad()
        (scores.sum() + features.sum()).backward()
        seen.append(_copy(features.grad))
    return seen


@case
def equal_results_differ_in_grad_mode(compile_):
    """The same sum with and without autograd gives two tensors, of which one requires grad."""

    def f(x):
        plain = x + 2
        with torch.enable_grad():
            return plain, x + 2

    run, seen = compile_(f), []
    for _ in range(CALLS):
        with torch.no_grad():
            a, b = run(_leaf(3))
        seen.append([a.requires_grad, b.requires_grad, a.data_ptr() == b.data_ptr(), _copy(a)])
    return seen


@case
def sparse_embedding_gradient_stays_sparse(compile_):
    """A sparse table's gradient has the sparse layout, and SparseAdam accepts it."""
    table, head = nn.Embedding(10, 4, sparse=True, padding_idx=0), nn.Linear(4, 1)
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
    run, seen = compile_(lambda ids: head(table(ids)).square().sum()), []
    for _ in range(CALLS):
        optimizer.zero_grad()
        run(torch.randint(10, (2, 3))).backward()
        optimizer.step()
        seen.append([table.weight.grad.is_sparse, _copy(table.weight)])
    return seen


@case
def subclass_override_applies_once(compile_):
    """After plain calls, a subclass that offsets each subtraction comes in, and keeps its type."""

    class Biased(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result + 10 if func is torch.sub else result

    run, seen = compile_(lambda a, b: torch.sub(a, b)), []
    for step in range(6):
        a = torch.randn(3)
        y = run(a.as_subclass(Biased) if step >= 3 else a, torch.ones(3))
        seen.append([type(y) is Biased, y.as_subclass(torch.Tensor)])
    return seen


def _train(compile_, make_optimizer, make_schedule, schedule_inside, steps=8):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = make_optimizer(net.parameters())
    schedule = make_schedule(optimizer)

    def step(x):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
        if schedule_inside:
            schedule.step()

    run, seen = compile_(step), []
    for _ in range(steps):
        run(torch.randn(6, 4))
        if not schedule_inside:
            schedule.step()
        rate = optimizer.param_groups[0]["lr"]
        seen.append([_weights(net), type(rate) is float, float(rate)])
    return seen


@case
def schedule_steps_inside_the_call(compile_):
    """A fused AdamW and its decaying schedule both step inside the function."""
    adamw = functools.partial(torch.optim.AdamW, lr=0.05, fused=True)
    return _train(compile_, adamw, lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.5), True)


@case
def schedule_is_made_after_step_is_compiled(compile_):
    """optimizer.step is replaced by its compiled form, and a schedule is attached afterwards."""
    layer = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    optimizer.step = compile_(optimizer.step)
    schedule, seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), []
    for _ in range(CALLS):
        optimizer.zero_grad()
        layer(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()
        schedule.step()
        seen.append(_weights(layer))
    return seen


@case
def view_of_an_intermediate_is_resized(compile_):
    """Growing a view with resize_ leaves the shape and values of its base alone."""

    def f(x):
        base = x * 2
        base.view(-1).resize_(9)
        return base - 1

    run = compile_(f)
    return [run(torch.randn(2)) for _ in range(CALLS)]


@case
def term_made_under_no_grad_still_trains(compile_):
    """Such a result is added to another loss, and contributes its gradient."""
    weight = _leaf(3)

    def penalty():
        with torch.enable_grad():
            return weight.square().sum()

    run, seen = compile_(penalty), []
    for _ in range(CALLS):
        weight.grad = None
        with torch.no_grad():
            term = run()
        (term + weight.sum()).backward()
        seen.append(weight.grad)
    return seen


@case
def result_and_its_flat_view_are_two_objects(compile_):
    """Reshaping one result in place leaves alone another that is a view of the same shape."""

    def f(x):
        h = x * 2
        return h, h.view(-1)

    run, seen = compile_(f), []
    for _ in range(CALLS):
        h, flat = run(torch.randn(3))
        flat.unsqueeze_(0)
        seen.append([h.dim(), flat is h])
    return seen


@case
def second_backward_when_nothing_was_saved(compile_):
    """Sums and slices save no tensors, so eager can go back through them twice."""
    run, seen = compile_(lambda a, b: torch.cat([a + b, a])), []
    for step in range(CALLS):
        a, b = _leaf(3), _leaf(3)
        y = run(a, b)
        for _ in range(1 + (step >= 3)):
            y.square().sum().backward()
        seen.append([a.grad, b.grad])
    return seen
