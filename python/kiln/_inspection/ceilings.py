"""The fastest that a device is seen to copy memory, and to multiply matrices."""

import functools
import time
from collections.abc import Callable

import torch

from kiln import _native
from kiln._compile.api import Recipe

_COPIED_BYTES = 128 << 20


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter() - start

    return min(seconds() for _ in range(6))


@functools.cache
@torch.no_grad()
def measure(name: str) -> dict[str, float]:
    """Bytes and operations a second. The latter are float32 on a CPU and float16 on a GPU."""
    device = torch.device(name)
    source = torch.ones(_COPIED_BYTES, dtype=torch.uint8, device=device)
    copying = _best_seconds(functools.partial(torch.empty_like(source).copy_, source), device)
    side, dtype = (1024, torch.float32) if device.type == "cpu" else (4096, torch.float16)
    square = torch.ones(side, side, dtype=dtype, device=device)
    ours = Recipe(False, None, "default", {}, _native.Compiler()).apply(lambda x: x @ x)
    runners = (functools.partial(ours, square), functools.partial(torch.mm, square, square))
    multiplying = min(_best_seconds(runner, device) for runner in runners)
    return {"bytes": 2 * _COPIED_BYTES / copying, "operations": 2 * side**3 / multiplying}
