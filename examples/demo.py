"""Compiles a small Llama-style model with Kiln and times it beside eager PyTorch."""

import argparse
import pprint
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import kiln
import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LAYERS, LENGTH = 128, 8, 4, 256
HEAD_WIDTH = WIDTH // HEADS


def rms_norm(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Block(nn.Module):
    """Written in plain tensor ops, each of which costs eager a pass over memory."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        position = torch.arange(LENGTH, device=x.device)
        frequency = torch.exp(torch.arange(HEAD_WIDTH // 2, device=x.device) * -0.5)
        angle = position[:, None] * frequency
        cos, sin = angle.cos(), angle.sin()

        q, k, v = self.qkv(rms_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = rotate(q, cos, sin) @ rotate(k, cos, sin).mT * HEAD_WIDTH**-0.5
        scores = scores.masked_fill(position > position[:, None], -torch.inf)
        x = x + self.mix((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

        gate, value = self.up(rms_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value)


def seconds(model: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> float:
    start = time.perf_counter()
    model(x)
    if x.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args(argv).device)

    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(LAYERS))).to(device)
    x = torch.randn(64 if device.type == "cuda" else 4, LENGTH, WIDTH, device=device)
    runs_before = kiln.stats()["compiled_runs"]
    compiled = kiln.compile(model)

    with torch.no_grad():
        expected = model(x)
        first_call = seconds(compiled, x)
        error = ((compiled(x) - expected).norm() / expected.norm()).item()
        samples = [(seconds(model, x), seconds(compiled, x)) for _ in range(15)]
    eager_ms, kiln_ms = (statistics.median(times) * 1e3 for times in zip(*samples, strict=True))

    print(f"A {LAYERS}-layer transformer on {device}, input {tuple(x.shape)}")
    print(f"first call  {first_call:8.2f} s, with compilation")
    print(f"eager       {eager_ms:8.2f} ms")
    print(f"kiln        {kiln_ms:8.2f} ms, {eager_ms / kiln_ms:.2f} times eager's speed")
    print(f"error       {error:8.1e} relative to eager")
    pprint.pp(kiln.stats())

    if kiln.stats()["compiled_runs"] == runs_before:
        print("Kiln ran nothing compiled.", file=sys.stderr)
        return 1
    if not error < 1e-4:
        print("Kiln's result differs from eager's.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
