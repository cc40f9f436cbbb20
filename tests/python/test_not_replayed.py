"""Values read from tensors, and the calls that kiln.compile does not replay."""

import functools
import itertools
import random
import sys
import time

import kiln
import numpy as np
import pytest
import torch
from harness import Counts, randn, run_python
from kiln._backend import Backend


def test_a_mask_that_is_sometimes_full_gives_two_variants(machine):
    def attend(x, mask, calls):
        noisy = x + torch.rand_like(x)
        calls += 1
        return noisy.softmax(1) if mask.all() else noisy.masked_fill(~mask, -9).softmax(1)

    compiled, before = machine.capture(attend), kiln.stats()
    for step in range(12):
        args = randn(3, 5), torch.arange(5) < (5 if step % 3 else step // 3 + 1), torch.zeros(())
        outcomes = []
        for function in (compiled, attend):
            torch.manual_seed(step)
            own = machine.place(args)
            outcomes.append((function(*own), own, torch.rand(2, device=machine.device)))
        torch.testing.assert_close(*outcomes)
    counts = Counts.since(before)
    assert (counts.programs, counts.eager_runs, counts.compiled_runs) == (2, 2, 10)


def test_nothing_that_a_check_protects_runs_before_it(machine):
    def look_up(table, rows):
        shifted = rows + 1
        return table[shifted] if (shifted < len(table)).all() else table[:3] * 0

    calls = [(randn(4, 2), torch.tensor([0, 1, row])) for row in (2, 2**40, 0)]
    machine.check_calls(look_up, calls, route="capture")


def test_checks_on_no_input_are_folded(machine):
    def function(x):
        return x + torch.arange(4, device=x.device).sum().item()

    [program] = kiln.explain(machine.capture(function))(*machine.place([randn(3)])).programs
    assert [step.is_kernel for step in program.steps] == [True]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0] * 2,
        lambda x: x * len(x.relu().nonzero()),
        lambda x: x * x.sum().item(),
        lambda x: x + sum(x.tolist()),
        lambda x: torch.tensor([x.sum(), x.max()]),
        lambda x: x[None][:, [x.argmax(), x.argmin()]],
        lambda x: x + torch.equal(x, x.abs()),
    ],
)
def test_values_read_from_tensors_are_never_stale(function):
    compiled, before = kiln.compile(function, fullgraph=True), kiln.stats()
    for values in [[1.0, 2, 3], [1, 2, 3], [-1, 5, 3], [-1, 5, 3], [1, 2, 3]]:
        x = torch.tensor(values, dtype=torch.float32)
        torch.testing.assert_close(compiled(x), function(x))
    # One that reads a float is recorded once more, with a symbol for that.
    assert Counts.since(before).compiled_runs >= 2


def test_an_error_that_the_function_catches():
    def root(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x * 0

    compiled = kiln.compile(root, fullgraph=True)
    for x in (torch.eye(2), torch.eye(2), -torch.eye(2), torch.eye(2) * 4):
        torch.testing.assert_close(compiled(x), root(x))


def assigning_data():
    total = torch.zeros(2)

    def function(x):
        total.data = total + x
        return total * 2

    return function


def with_(value, function):
    return lambda: (lambda own: lambda x: function(own, x))(value())


def scaled_by_first(numbers, x):
    for number in numbers:
        return x * number


UNREPLAYABLE = {
    ".data": assigning_data,
    "random": lambda: lambda x: x * random.random(),
    "RandomState": lambda: lambda x: x * np.random.rand(),
    "Generator": with_(lambda: np.random.default_rng(0), lambda own, x: x * own.random()),
    "time.time": lambda: lambda x: x * (time.time() > 0),
    "passes time.time": with_(lambda: functools.partial(time.time), lambda own, x: x * (own() > 0)),
    "count": with_(itertools.count, lambda own, x: x * next(own)),
    "cycle": with_(lambda: itertools.cycle([1, 2]), lambda own, x: x * next(own)),
    "advances a generator": with_(lambda: (k for k in range(99)), scaled_by_first),
    "print": lambda: lambda x: (print(end=""), x + 1)[1],
    "Tensor.numpy": lambda: lambda x: x * float(x.numpy().sum()),
    "manual_seed": lambda: lambda x: (torch.default_generator.manual_seed(1), x + torch.rand(2))[1],
    "cannot trace back": with_(lambda: torch.ones(4)[2:], lambda own, x: x + own._base[:2]),
    "cannot make again": lambda: lambda x: iter([x + 1]),
}


@pytest.mark.parametrize("reason", UNREPLAYABLE)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_replayed_is_named(reason):
    def results(function):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return [list(function(torch.full((2,), float(k)))) for k in range(6)]

    build, before = UNREPLAYABLE[reason], kiln.stats()
    torch.testing.assert_close(results(kiln.compile(build())), results(build()))
    counts = Counts.since(before)
    [said] = counts.not_replayed
    assert reason in said and __file__ in said
    with pytest.raises(kiln.KilnError, match=f"{reason}.*test_not_replayed.py:"):
        results(kiln.compile(build(), fullgraph=True))


def test_generator_that_the_call_leaves_alone_is_no_obstacle():
    own = {"batches": (k for k in range(9)), "scales": [2]}
    compiled = kiln.compile(lambda x: x * next(iter(own["scales"])), fullgraph=True)
    before = kiln.stats()
    for _ in range(3):
        assert compiled(torch.ones(1)).item() == 2
        next(own["batches"])
    assert Counts.since(before).eager_runs == 1


def test_lazy_set_up_is_recorded_again():
    cache = {}

    def function(x):
        if "table" not in cache:
            cache["table"] = torch.arange(3.0)
        return x + cache["table"]

    compiled, before = kiln.compile(function, fullgraph=True), kiln.stats()
    for _ in range(4):
        assert compiled(torch.ones(3)).tolist() == [1, 2, 3]
    assert Counts.since(before).eager_runs == 2


@pytest.mark.filterwarnings("ignore")
def test_only_the_calls_of_that_kind_run_in_python():
    def function(x, is_noisy):
        return x * random.random() if is_noisy else x + 1

    compiled = kiln.compile(function)
    for is_noisy in (True, False, True):
        compiled(randn(2), is_noisy)
    before = kiln.stats()
    compiled(randn(2), False)
    assert (
        Counts.since(before).compiled_runs == 1 and sum(map(len, compiled._variants.values())) == 1
    )


def test_transforms_and_modes_around_it_see_every_op():
    from torch.utils.flop_counter import FlopCounterMode

    compiled, x = kiln.compile(lambda y: (y @ y).sum()), randn(4, 4)
    compiled(x)
    with FlopCounterMode(display=False) as counter:
        compiled(x)
    assert counter.get_total_flops() == 128
    torch.testing.assert_close(torch.vmap(compiled)(x[None]), (x @ x).sum()[None])
    torch.testing.assert_close(
        torch.func.grad(compiled)(x), torch.func.grad(compiled.__wrapped__)(x)
    )
    torch.testing.assert_close(
        torch.compile(compiled, backend="kiln", fullgraph=True)(x), (x @ x).sum()
    )


def test_it_imports_neither_dynamo_nor_inductor():
    done = run_python("""
        import sys, kiln, torch
        model = kiln.compile(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)))
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
        slow = {"torch._dynamo", "torch._inductor", "sympy"}
        print(kiln.stats()["compiled_runs"], *slow.intersection(sys.modules))
    """)
    assert done.stdout.split() == ["4"], done.stderr


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_call_of_torch_compile_inside_it(dynamic):
    inner = torch.compile(lambda x: x.exp() + 1, backend="kiln", dynamic=dynamic)
    compiled = kiln.compile(lambda x: inner(x) * 2)
    for call in (inner, inner, compiled, compiled, compiled):
        x = randn(4)
        torch.testing.assert_close(call(x), (x.exp() + 1) * (1 if call is inner else 2))


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_native_code_fills_is_not_taken_for_blank():
    unit = torch.jit.CompilationUnit("def pair():\n    return torch.tensor([7.0, 8.0])\n")
    pair = unit.pair
    with pytest.raises(kiln.KilnError, match="native code fills a tensor"):
        kiln.compile(lambda x: x + pair(), fullgraph=True)(torch.zeros(2))


def test_dynamo_leaves_the_recording_of_a_backward_alone():
    def step(x):
        x.sin().sum().backward()
        return x.grad * 2

    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return Backend()(graph, inputs)

    compiled = torch.compile(step, backend=backend)
    for _ in range(3):
        x = randn(5, grad=True)
        torch.testing.assert_close(compiled(x), x.cos() * 2)
    assert len(traced) == 2


def test_a_call_that_starts_again_imports_a_module_once(tmp_path, monkeypatch, capsys):
    (tmp_path / "imported_late.py").write_text("print('imported')")
    monkeypatch.syspath_prepend(tmp_path)

    def function(x):
        if "imported_late" not in sys.modules:
            import imported_late  # noqa: F401
        return x * 2, random.random()

    with pytest.warns(UserWarning, match="cannot replay"):
        compiled = kiln.compile(function, dynamic=True)
        assert all(compiled(x)[0].equal(x * 2) for x in map(randn, range(2, 8)))
    assert capsys.readouterr().out == "imported\n" and sys.modules.pop("imported_late")


def test_a_function_inside_that_must_be_one_graph_of_dynamos():
    inner = torch.compile(lambda x: x.sin() + 1, backend="eager", fullgraph=True)
    compiled, x = kiln.compile(lambda x: inner(x) * 2), torch.ones(2)
    with pytest.warns(UserWarning, match="torch.compile has compiled"):
        results = [compiled(x) for _ in range(3)]
    torch.testing.assert_close(results, [x.sin() * 2 + 2] * 3)
