"""With `freezing`, what depends on the weights alone is computed once."""

import functools

import kiln
import pytest
import torch
from harness import Counts, randn
from torch import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(6, 8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        weight = self.weight.softmax(1)
        return x * weight.sum(0) + self.calls.exp(), weight[0] * 2


@pytest.mark.parametrize("route", ["capture", "compile"])
@torch.no_grad()
def test_weights_are_folded_and_state_is_not(machine, route):
    ours, eagers = Scaled().to(machine.device), Scaled().to(machine.device)
    eagers.load_state_dict(ours.state_dict())
    settings = {"freezing": True} if route == "capture" else {"options": {"freezing": True}}
    compiled, x = getattr(machine, route)(ours, **settings), randn(3, 8).to(machine.device)

    def runs_of_a_call():
        before, result = kiln.stats(), compiled(x)
        torch.testing.assert_close(result, eagers(x))
        result[1].zero_()  # It is the caller's.
        return Counts.since(before).compiled_runs

    assert [runs_of_a_call() for _ in range(4)][2:] == [1, 1]
    for model in (ours, eagers):
        model.weight.mul_(3)
    assert [runs_of_a_call() for _ in range(2)] == [1 + (machine.device == "cpu"), 1]


def doubled_by_a_program(weight):
    double, alias = kiln.compile(lambda x: x.mul_(2).ndim), weight.data
    double(torch.ones_like(alias))
    return lambda: double(alias)


# Each takes a weight before it is frozen, and gives what writes to it afterwards.
WRITERS = {
    "data": lambda w: lambda: w.data.mul_(2),
    "kept data": lambda w: w.data[1:].neg_,
    "new data": lambda w: lambda: setattr(w, "data", w.data * 2),
    "numpy": lambda w: lambda: w.detach().numpy().__imul__(2),
    "kept numpy": lambda w: functools.partial(w.detach().numpy().__imul__, 2),
    "storage": lambda w: lambda: w.untyped_storage().copy_((w * 2).untyped_storage()),
    "program": doubled_by_a_program,
}


@pytest.mark.parametrize("route", ["capture", "compile"])
@pytest.mark.parametrize("writer", WRITERS)
@torch.no_grad()
def test_a_write_that_leaves_the_version_alone(real_machine, route, writer):
    if "numpy" in writer and real_machine.device == "cuda":
        pytest.skip("NumPy has no GPU")
    model, x = nn.Linear(37, 64).to(real_machine.device), randn(20, 37).to(real_machine.device)
    settings = {"freezing": True} if route == "capture" else {"options": {"freezing": True}}
    write, compiled = WRITERS[writer](model.weight), getattr(real_machine, route)(model, **settings)
    compiled(x)
    for _ in range(3):
        before = kiln.stats()
        results = compiled(x), compiled(x)
        assert Counts.since(before).eager_runs == 0 and Counts.since(before).compiled_runs >= 2
        torch.testing.assert_close(results, (model(x),) * 2, rtol=1e-4, atol=1e-4)
        write()


@pytest.mark.parametrize("kind", ["inference", "borrowed", "shared"])
@torch.inference_mode()
def test_weights_of_other_kinds(kind):
    array, model, x = randn(64, 37).numpy(), nn.Linear(37, 64), randn(20, 37)
    if kind == "borrowed":
        model.weight = nn.Parameter(torch.from_numpy(array))
    if kind == "shared":
        model.share_memory()
    compiled = kiln.compile(model, freezing=True)
    for _ in range(3):
        array *= 2
        model.weight.add_(1)
        compiled(x)
        before = kiln.stats()
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
    assert (Counts.since(before).compiled_runs, Counts.since(before).eager_runs) == (1, 0)


@torch.no_grad()
def test_statistics_that_training_has_moved():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), randn(2, 3, 6, 6)
    compiled = kiln.compile(lambda: model(x), freezing=True)
    for _ in range(4):
        model.train()(x + 5), model.eval()
        before = kiln.stats()
        torch.testing.assert_close(compiled(), model(x), rtol=1e-4, atol=1e-4)
    assert Counts.since(before).compiled_runs == 2


@torch.no_grad()
def test_programs_that_share_a_weight_see_writes_and_not_reads():
    model = nn.Linear(37, 64)
    compiled = kiln.compile(model, freezing=True, dynamic=False)
    # One row reads the weight where it lies, and the others have it packed.
    inputs = [randn(rows, 37) for rows in (20, 1, 30)]

    def runs_of_a_round():
        before = kiln.stats()
        results = [compiled(x) for x in inputs]
        runs = Counts.since(before).compiled_runs
        torch.testing.assert_close(results, [model(x) for x in inputs], rtol=1e-4, atol=1e-4)
        return runs

    assert [runs_of_a_round() for _ in range(3)] == [0, 5, 3]
    model.weight.data.neg_()
    assert [runs_of_a_round() for _ in range(2)] == [5, 3]


@torch.no_grad()
def test_a_program_writes_to_a_frozen_weight_itself():
    model, x = nn.Linear(37, 64), randn(20, 37)
    other = nn.Linear(37, 64)
    other.weight = nn.Parameter(model.weight.data)  # with a version of its own
    first, second = (kiln.compile(one, freezing=True) for one in (model, other))
    double = kiln.compile(lambda: other.weight.mul_(2).ndim)
    for _ in range(4):
        before = kiln.stats()
        torch.testing.assert_close(
            (first(x), second(x)), (model(x), other(x)), rtol=1e-4, atol=1e-4
        )
        double()
    assert Counts.since(before).compiled_runs == 5


def test_training_folds_nothing(machine):
    model = nn.Linear(4, 4).to(machine.device)
    compiled = machine.capture(lambda: model.weight.exp().sum(0).max(), freezing=True)
    for _ in range(3):
        model.weight.data += 1
        loss = compiled()
        loss.backward()
        torch.testing.assert_close(loss, model.weight.exp().sum(0).max())


@torch.no_grad()
def test_a_convolutional_network(real_machine):
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16)
    model, x = nn.Sequential(*layers).eval().to(real_machine.device), randn(2, 8, 9, 9)
    model[1].running_var.uniform_(1, 2)
    compiled, x = real_machine.capture(model, freezing=True), x.to(real_machine.device)
    for _ in range(4):
        before = kiln.stats()
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    assert Counts.since(before).compiled_runs == 1


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(37, 64), (5, 37)),
        (lambda: nn.Linear(1000, 1088), (2, 53, 1000)),
        (lambda: nn.Linear(20, 70), (9, 20)),
        (lambda: nn.Conv2d(100, 128, 3, padding=1), (1, 100, 7, 7)),
        (lambda: nn.Conv2d(3, 64, 7, stride=2, padding=3), (2, 3, 20, 21)),
        (lambda: nn.Conv2d(16, 256, 3, groups=2, dilation=2), (2, 16, 9, 9)),
        (lambda: nn.ConvTranspose2d(8, 64, 3), (1, 8, 5, 5)),
        (lambda: nn.ConvTranspose1d(8, 64, 4, stride=2), (3, 8, 5)),
        (lambda: nn.TransformerEncoderLayer(192, 2, 128, dropout=0.0), (7, 2, 192)),
    ],
)
@torch.no_grad()
def test_weights_that_are_packed_ahead(layer, shape):
    torch.manual_seed(0)
    model, x = layer().eval(), randn(*shape)
    compiled = kiln.compile(lambda y: model(y).relu() + model(y * 2), freezing=True)
    for _ in range(4):
        before = kiln.stats()
        expected = model(x).relu() + model(x * 2)
        torch.testing.assert_close(compiled(x), expected, rtol=1e-4, atol=1e-4)
    counts = Counts.since(before)
    assert (counts.compiled_runs, counts.eager_runs) == (1, 0)


@torch.no_grad()
def test_packed_weights_serve_any_batch(tmp_path):
    model, path = nn.Sequential(nn.Linear(4203, 128), nn.Linear(128, 1088)), tmp_path / "model.kiln"
    sizes = [{0: torch.export.Dim("batch")}]
    assert not kiln.export(model, (randn(3, 4203),), path=path, dynamic_shapes=sizes).needs_libtorch
    loaded = kiln.load(path)
    for batch in (1, 8, 9, 70):
        x = randn(batch, 4203)
        torch.testing.assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-4)
