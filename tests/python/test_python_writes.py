"""What a call does to Python state is replayed."""

import collections
import threading
import types

import kiln
import pytest
import torch
from harness import THREADS, Counts, randn
from sequences import SIZES, check
from torch import nn

STEPS = 0


def attributes():
    own = types.SimpleNamespace(calls=0, mean=0.0, rows=torch.zeros(0, 3))

    def function(x):
        own.calls += 1
        own.mean += (x.mean().item() - own.mean) / own.calls
        own.rows = torch.cat([own.rows, x])
        return own.rows.sum(0) * own.mean

    return function, lambda: vars(own)


def variables():
    last, count = torch.zeros(2, 3), 0

    def function(x):
        nonlocal last, count
        last, count = last + x, count + 2
        return last * count

    return function, lambda: (last, count)


def global_():
    global STEPS
    STEPS = 0

    def function(x):
        global STEPS
        STEPS += 1
        return x * STEPS

    return function, lambda: STEPS


def class_attribute():
    class Counter:
        made = 0

    def function(x):
        Counter.made += 1
        return x + Counter.made

    return function, lambda: Counter.made


def logs():
    log = {"losses": [], "steps": 0, "recent": collections.deque(maxlen=3), "pairs": []}

    def function(x):
        log["steps"] += 1
        log["losses"].append(x.sum().item())
        log["recent"].append(x * 2)
        log["pairs"] += [{"step": log["steps"], "rows": x.shape[0]}]
        return x + 1

    return function, lambda: log


def items():
    own = {"pair": (0, torch.zeros(3)), "ring": [torch.ones(3), 1.0], "seen": set(), "odd": None}

    def function(x):
        step, total = own["pair"]
        own["pair"] = step + 1, total + x[0]
        own["ring"][0], own["ring"][1] = own["ring"][0] * x[1], own["ring"][1] / 2
        own["seen"].add("a call")
        if step % 2:
            own["odd"] = x - 1
        else:
            del own["odd"]
        return total

    return function, lambda: own


def reset_to_what_it_was():
    own = types.SimpleNamespace(count=0)

    def function(x):
        result, own.count = x * own.count, 2
        return result

    def observe():
        seen, own.count = own.count, next(counts)
        return seen

    counts = iter([2, 3, 2, 5, 6, *range(20)])
    own.count = 1
    return function, observe


@pytest.mark.parametrize(
    "build", [attributes, variables, global_, class_attribute, logs, items, reset_to_what_it_was]
)
def test_state_is_left_as_eager_leaves_it(build):
    def program(compile_):
        function, observe = build()
        compiled = compile_(function)
        for _ in range(16):
            yield compiled(randn(2, 3)), observe()

    counts = check(program, kiln.compile(fullgraph=True))
    assert counts.programs <= 2 and counts.compiled_runs >= 11, counts


def test_a_log_among_the_arguments():
    def program(compile_):
        compiled = compile_(lambda x, log: log.append(x.sum()))
        for _ in range(2):
            log = []
            for size in SIZES:
                compiled(randn(size), log)
                yield log

    assert check(program).compiled_runs >= 13


@pytest.mark.parametrize(
    "read", [len, sum, lambda log: log[-1], lambda log: torch.tensor(log).sum()]
)
def test_a_log_that_is_read_too(read):
    def program(compile_):
        log = []
        compiled = compile_(lambda x: (log.append(x.sum().item()), x * read(log))[1])
        for _ in range(12):
            yield compiled(randn(3)), log

    assert check(program).compiled_runs == 0


def test_nothing_is_written_before_a_check_fails():
    def program(compile_):
        own = {"calls": 0, "log": []}

        def function(x):
            own["calls"] += 1
            own["log"].append(own["calls"])
            if (x < 0).any():
                raise ValueError("it is negative")
            return x.sqrt()

        compiled = compile_(function)
        for step in range(10):
            try:
                yield compiled(torch.full((3,), -1.0 if step in (2, 7) else step))
            except ValueError:
                yield "an error"
            yield own

    assert check(program).compiled_runs >= 4


def test_threads_lose_no_count():
    own = types.SimpleNamespace(calls=0)

    @kiln.compile
    def function(x):
        own.calls += 1
        return (x @ x).relu()

    x = randn(96, 96)
    for _ in range(4):
        function(x)
    threads = [
        threading.Thread(target=lambda: [function(x) for _ in range(50)]) for _ in range(THREADS)
    ]
    before = kiln.stats()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert own.calls == 4 + 50 * THREADS
    assert Counts.since(before).compiled_runs == 50 * THREADS


def test_training_with_a_counter():
    class Annealed(nn.Linear):
        steps = 0

        def forward(self, x):
            self.steps += 1
            self.last = hidden = super().forward(x)
            return (hidden / self.steps).tanh()

    def program(compile_):
        layer = Annealed(4, 4)
        compiled = compile_(layer)
        for step, size in enumerate(SIZES):
            y = compiled(randn(size, 4))
            (y.sum() + layer.last.sum() if step > 6 else y.sum()).backward()
            yield y, layer.steps, layer.last, layer.weight.grad

    assert check(program).compiled_runs >= 10


OPTIMIZERS = [
    cls
    for cls in vars(torch.optim).values()
    if isinstance(cls, type)
    and cls not in (torch.optim.Optimizer, torch.optim.LBFGS, torch.optim.SparseAdam)
]


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_optimizer_with_a_schedule(real_machine, kind):
    def program(compile_):
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))
        optimizer = kind(model.to(real_machine.device).parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

        @compile_
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            schedule.step()

        for size in SIZES * 2:
            step(randn(size, 4).to(real_machine.device))
            yield list(model.parameters()), optimizer.state_dict(), schedule.state_dict()

    counts = check(program, real_machine.capture)
    # RAdam changes its formula after five steps.
    assert counts.programs <= 1 + (kind is torch.optim.RAdam) and counts.compiled_runs >= 16, counts
