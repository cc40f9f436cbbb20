"""Models that the tests of packages share."""

import founding
import kiln
import torch


class Tally(torch.nn.Module):
    """All its steps are Kiln's own. tests/fixtures/tally-v1.kiln holds it, with dynamic rows."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0))
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        self.total += x.detach().sum(0)
        return (x * self.weight).softmax(1) + self.total


def export_spectral(path, device):
    model, shapes = (
        founding.Spectral().to(device),
        [{0: torch.export.Dim("batch", min=1, max=1024)}],
    )
    return model, kiln.export(
        model, torch.randn(1, 6, device=device), path=path, dynamic_shapes=shapes
    )
