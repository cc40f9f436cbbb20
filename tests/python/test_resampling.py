"""The lowerings of F.interpolate, forward and backward."""

import pytest
import torch
from harness import randn

aten = torch.ops.aten
CASES = [
    ("upsample_nearest1d", [7], [17], ()),
    ("upsample_nearest2d", [5, 6], [10, 18], (2.0, 3.0)),
    ("_upsample_nearest_exact2d", [5, 6], [20, 6], ()),
    ("upsample_nearest1d", [3], [12], (4.3,)),
    ("_upsample_nearest_exact3d", [3, 8, 5], [4, 3, 9], ()),
    ("upsample_linear1d", [9], [13], (False, 1.5)),
    ("upsample_bilinear2d", [5, 9], [12, 4], (True,)),
    ("upsample_trilinear3d", [3, 4, 5], [6, 4, 2], (False,)),
    ("upsample_bicubic2d", [6, 7], [11, 5], (False,)),
]


@pytest.mark.parametrize(("name", "before", "after", "settings"), CASES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_resampling(machine, name, before, after, settings, channels_last):
    def both_ways(x, gradient):
        forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward").default
        return [forward(x, after, *settings), backward(gradient, after, [2, 3, *before], *settings)]

    args = [randn(2, 3, *before), randn(2, 3, *after)]
    if channels_last:
        args = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in args]
    assert not machine.check(both_ways, *args, route="capture").fallbacks
