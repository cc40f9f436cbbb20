"""Times single kernels on a GPU, and decoding, beside Inductor and the bandwidth of a copy.

A kernel's bytes are those of its arguments and results, which is the least that it could move.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import kiln
import torch
import torch.nn.functional as F
import turns
import workloads
from measure import describe_machine
from torch import Tensor
from torch.utils._pytree import tree_leaves

WIDTHS = (64, 256, 1024, 4096, 16384, 131072)
DTYPE = torch.bfloat16
ROUNDS, REPEATS = 7, 10
EPSILON = 1e-5

Runner = Callable[[], Any]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPSILON)


def rms_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> Any:
    normalized, weighted = x.float() * scale, gradient.float() * weight
    for_x = (weighted - normalized * (weighted * normalized).mean(1, keepdim=True)) * scale
    return for_x.to(DTYPE), (gradient * normalized).sum(0).to(DTYPE)


def layer_norm_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, mean: Tensor, scale: Tensor
) -> Any:
    return torch.ops.aten.native_layer_norm_backward(
        gradient, x, weight.shape, mean, scale, weight, weight, [True] * 3
    )


def softmax_backward(gradient: Tensor, weights: Tensor) -> Tensor:
    return torch._softmax_backward_data(gradient, weights, 1, weights.dtype)


# Each letter is an operand: a matrix, a row, a column of a norm's statistics, or labels.
KERNELS: dict[str, tuple[Callable[..., Any], str]] = {
    "pointwise": (lambda x, y, bias: F.silu(x + bias) * y, "mmr"),
    "transpose": (lambda x: x.T.contiguous(), "m"),
    "softmax": (lambda x: x.softmax(1), "m"),
    "softmax backward": (softmax_backward, "mm"),
    "layer norm": (lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias), "mrr"),
    "layer norm backward": (layer_norm_backward, "mmrcc"),
    "RMS norm": (rms_norm, "mr"),
    "RMS norm backward": (rms_norm_backward, "mmrc"),
    "cross-entropy": (lambda x, labels: F.cross_entropy(x.float(), labels), "ml"),
    "column sums": (lambda x: x.sum(0), "m"),
}


def operands(name: str, width: int, elements: int, device: str) -> list[Tensor]:
    rows = elements // width
    with torch.device(device):
        makers: dict[str, Callable[[], Tensor]] = {
            "m": lambda: torch.randn(rows, width, dtype=DTYPE),
            "r": lambda: torch.randn(width, dtype=DTYPE),
            "c": lambda: torch.rand(rows, 1, dtype=torch.float32 if device == "cuda" else DTYPE),
            "l": lambda: torch.randint(width, (rows,)),
        }
        return [makers[letter]() for letter in KERNELS[name][1]]


def start_inductor(name: str, given: list[Tensor]) -> Runner:
    torch.compiler.reset()
    runner = functools.partial(torch.compile(KERNELS[name][0], dynamic=False), *given)
    runner()
    return runner


@torch.no_grad()
def fill_cache(name: str, elements: int, device: str) -> None:
    with turns.sharing():
        for width in WIDTHS:
            start_inductor(name, operands(name, width, elements, device))


def median_seconds(device: str, *runners: Runner) -> list[float]:
    wait = torch.get_device_module(device).synchronize

    def seconds(runner: Runner) -> float:
        runner()
        wait()
        start = time.perf_counter()
        for _ in range(REPEATS):
            runner()
        wait()
        return (time.perf_counter() - start) / REPEATS

    with turns.alone():
        rounds = [[seconds(runner) for runner in runners] for _ in range(1 + ROUNDS)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def race(
    name: str, given: list[Tensor], copy: Runner, device: str, has_peer: bool
) -> tuple[float, float, float]:
    """Kiln's bytes a second, Inductor's or else zero, and the copy's seconds."""
    function = KERNELS[name][0]
    ours = functools.partial(kiln.compile(function, fullgraph=True), *given)
    results, before = tree_leaves(ours()), kiln.stats()
    expected = function(*(x.float() if x.is_floating_point() else x for x in given))
    for actual, wide in zip(tree_leaves(ours()), tree_leaves(expected), strict=True):
        error = (actual.float() - wide).norm() / wide.float().norm()
        if not error < 1e-2:
            sys.exit(f"{name} is off by {error:.1e}")
    if kiln.stats()["fallbacks"] or kiln.stats()["compiled_runs"] == before["compiled_runs"]:
        sys.exit(f"{name} did not run in Kiln's own kernels")
    moved = sum(x.nbytes for x in given + results)
    peers = [start_inductor(name, given)] if has_peer else []
    copying, own, *theirs = median_seconds(device, copy, ours, *peers)
    return moved / own, moved / theirs[0] if theirs else 0, copying


def decoding(copy: Runner, copied_bytes: int, device: str) -> str:
    work = workloads.build("llama_decode", device)
    size = sum(parameter.nbytes for parameter in work.model.parameters())
    step = functools.partial(kiln.compile(work.forward), *work.inputs)
    copying, taken = median_seconds(device, copy, step)
    rate, ceiling = size / taken, copied_bytes / copying
    return (
        f"A copy moves {ceiling / 1e9:.0f} GB/s. `llama_decode` streams its weights at "
        f"{rate / 1e9:.0f} GB/s, which is {rate / ceiling:.0%} of that."
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(KERNELS), help=", ".join(KERNELS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--mebibytes", type=int, default=512, help="of each matrix")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--quick", action="store_true", help="only Kiln")
    args = parser.parse_args()
    if unknown := [name for name in args.kernels if name not in KERNELS]:
        parser.error(f"unknown kernel {unknown[0]}; choose from {', '.join(KERNELS)}")
    return args


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    elements = (args.mebibytes << 20) // DTYPE.itemsize
    if args.jobs > 1 and not args.quick:
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            fill = functools.partial(fill_cache, elements=elements, device=args.device)
            list(pool.map(fill, args.kernels))
    source = torch.ones(elements, dtype=DTYPE, device=args.device)
    copy, copied_bytes = (
        functools.partial(torch.empty_like(source).copy_, source),
        2 * source.nbytes,
    )
    lines = [
        f"| Row width | {' | '.join(map(str, WIDTHS))} |",
        "|---" + "|---:" * len(WIDTHS) + "|",
    ]
    shares, gains = [], []
    for name in args.kernels:
        cells = []
        for width in WIDTHS:
            given = operands(name, width, elements, args.device)
            ours, theirs, copying = race(name, given, copy, args.device, not args.quick)
            shares.append(ours * copying / copied_bytes)
            gains += [ours / theirs] if theirs else []
            cells.append(f"{shares[-1]:.0%}" + (f" ({gains[-1]:.2f}x)" if theirs else ""))
        lines.append(f"| {name} | {' | '.join(cells)} |")
        print(lines[-1], file=sys.stderr, flush=True)
    summary = f"The median is {statistics.median(shares):.0%}"
    summary += f", and the least speed-up {min(gains):.2f}x." if gains else "."
    parts = [f"{describe_machine(args.device, DTYPE)}.", "\n".join(lines), summary]
    print("\n\n".join([*parts, decoding(copy, copied_bytes, args.device)]))


if __name__ == "__main__":
    main()
