"""With dynamic=True, one program serves every size."""

import pytest
import torch
import torch.nn.functional as F
from harness import randn

SIZES = [(3, 17), (5, 64), (2, 7), (9, 130)]

CASES = {
    "pointwise": lambda x: (x * 2 + x[:, :1]).sigmoid(),
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, (24,)),
    "column_sums": lambda x: x.sum((0, 1)),
    "heads": lambda x: x.view(*x.shape[:2], 4, 6).transpose(1, 2).contiguous().tanh(),
    "flatten": lambda x: x.transpose(0, 1).reshape(-1).exp(),
    "cat": lambda x: torch.cat((x, x[:, 1:] * 2), 1),
    "sizes_as_numbers": lambda x: x / x.shape[1] + x.shape[0] ** 0.5,
    "causal_mask": lambda x: (x @ x.mT).tril().sum(-1) / 24,
    "pool": lambda x: F.max_pool2d(x, 3, 1, 1),
    "shortened": lambda x: x.diff(3, 1) * 2,
    "cumsum": lambda x: x.cumsum(1),
}


@pytest.mark.parametrize("name", CASES)
def test_one_program_for_all_sizes(machine, name):
    calls = [(randn(batch, length, 24, grad=True),) for batch, length in SIZES]
    counts = machine.check_calls(CASES[name], calls, dynamic=True, tolerance=1e-4)
    assert counts.programs == 2  # forward and backward


def test_convolutional_block(machine):
    def block(x, weight):
        return F.max_pool2d(F.conv2d(x, weight, padding=1).relu(), 2).mean((2, 3))

    weight = randn(8, 4, 3, 3, grad=True)
    calls = [(randn(n, 4, side, side + 3, grad=True), weight) for n, side in [(2, 12), (5, 18)]]
    assert machine.check_calls(block, calls, dynamic=True, tolerance=1e-3).programs == 2
