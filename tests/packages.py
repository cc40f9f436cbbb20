"""Models that the tests of packages share."""

from pathlib import Path

import founding
import kiln
import torch
from harness import Counts

FIXTURES = Path(__file__).parent / "fixtures"


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def check_at(loaded, function, calls):
    before, calls = kiln.stats(), list(calls)
    for args in calls:
        torch.testing.assert_close(loaded(*args), function(*args), rtol=1e-4, atol=1e-4)
    assert Counts.since(before).compiled_runs == len(calls)


class Tally(torch.nn.Module):
    """All its steps are Kiln's own. tests/fixtures/tally-v1.kiln holds it, with dynamic rows."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0))
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        self.total += x.detach().sum(0)
        return (x * self.weight).softmax(1) + self.total


class Counter(torch.nn.Module):
    """tests/fixtures/counter-v2.kiln holds it, with any number of rows. Its weight is folded."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(64, 4))
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        self.rows += len(x)
        return x @ (2 * self.weight).T + self.rows


def halved_if_positive(x):
    """tests/fixtures/halving-v2.kiln holds it, for two elements."""

    def halved():
        return torch.while_loop(lambda y: y.abs().max() > 1, lambda y: (y / 2,), (x,))[0]

    return torch.cond(x.sum() > 0, halved, lambda: -x)


def export_spectral(path, device):
    model, shapes = (
        founding.Spectral().to(device),
        [{0: torch.export.Dim("batch", min=1, max=1024)}],
    )
    return model, kiln.export(
        model, torch.randn(1, 6, device=device), path=path, dynamic_shapes=shapes
    )
