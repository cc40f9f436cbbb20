"""With `freezing`, what depends on the weights alone is computed once."""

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


@pytest.mark.parametrize("route", ["capture", "compile", "trace"])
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
    assert [runs_of_a_call() for _ in range(2)] == [2, 1]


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
