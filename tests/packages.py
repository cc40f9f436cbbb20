"""Models that the tests of packages share."""

from pathlib import Path

import founding
import kiln
import torch

FIXTURES = Path(__file__).parent / "fixtures"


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


def export_spectral(path, device):
    model, shapes = (
        founding.Spectral().to(device),
        [{0: torch.export.Dim("batch", min=1, max=1024)}],
    )
    return model, kiln.export(
        model, torch.randn(1, 6, device=device), path=path, dynamic_shapes=shapes
    )
