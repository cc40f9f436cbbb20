"""Times the workloads' large products on the CPU, and decoding, beside the machine's ceilings."""

import ctypes
import functools
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import kiln
import torch
import workloads

# Rows, inner size, columns, and whether the weight lies [columns, inner], as in nn.Linear.
PRODUCTS = [
    (128, 768, 768, True),
    (128, 768, 3072, True),
    (128, 3072, 768, True),
    (128, 576, 1536, True),
    (197, 768, 3072, True),
    (128, 768, 3072, False),
    (3072, 128, 768, False),
    (3136, 96, 384, True),
    (2048, 2048, 2048, True),
]
# Each product gets a new weight, so that these come from memory, as a model's do.
WEIGHT_BYTES = 128 << 20
ROUNDS = 15
DECODING_BATCHES = (1, 4, 8)


def load_ceilings() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("ceilings.c"), f"{folder}/ceilings.so"
        flags = "-O2 -march=native -ffp-contract=fast -fopenmp -shared -fPIC"
        command = shlex.split(f"{os.environ.get('CC', 'cc')} {flags}")
        subprocess.run([*command, source, "-o", library], check=True)
        ceilings = ctypes.CDLL(library)
    ceilings.multiply_add.restype = ctypes.c_double
    return ceilings


def median_seconds(*runners: Callable[[], object]) -> list[float]:
    """Interleaved, so that a slow spell of the machine falls on each alike."""

    def seconds(runner: Callable[[], object]) -> float:
        start = time.perf_counter()
        runner()
        return time.perf_counter() - start

    rounds = [[seconds(runner) for runner in runners] for _ in range(3 + ROUNDS)][3:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def multiply_all(x: torch.Tensor, weights: list[torch.Tensor]) -> list[torch.Tensor]:
    return [(x @ weight)[0].clone() for weight in weights]


@torch.no_grad()
def main() -> None:
    ceilings = load_ceilings()
    peak = functools.partial(ceilings.multiply_add, ctypes.c_long(20_000_000))
    print("| Product | PyTorch GFLOP/s | Kiln GFLOP/s | Peak GFLOP/s | Of peak |")
    print("|---|---:|---:|---:|---:|")
    for rows, inner, columns, is_linear in PRODUCTS:
        flop = 2 * rows * inner * columns
        count = max(1, min(WEIGHT_BYTES // (4 * inner * columns), 10**10 // flop))
        shape = (columns, inner) if is_linear else (inner, columns)
        weights = [torch.randn(shape) for _ in range(count)]
        given = torch.randn(rows, inner), [w.T if is_linear else w for w in weights]
        runners = (functools.partial(f, *given) for f in (multiply_all, kiln.compile(multiply_all)))
        theirs, ours, ceiling = median_seconds(*runners, peak)
        rates = [count * flop / theirs, count * flop / ours, peak() / ceiling]
        name = f"{rows} x {inner} x {columns}{', transposed' * is_linear}"
        cells = [name, *(f"{rate / 1e9:.0f}" for rate in rates), f"{rates[1] / rates[2]:.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)

    work = workloads.build("llama_decode", "cpu")
    size = sum(parameter.nbytes for parameter in work.model.parameters())
    memory = torch.ones(size // 4)
    print("\n| `llama_decode` | PyTorch GB/s | Kiln GB/s | Plain loop GB/s | Of that |")
    print("|---|---:|---:|---:|---:|")
    for batch in DECODING_BATCHES:
        tokens = work.inputs[0].repeat(batch, 1)
        times = median_seconds(
            *(functools.partial(f, tokens) for f in (work.forward, kiln.compile(work.forward))),
            lambda: ceilings.read_all(ctypes.c_void_p(memory.data_ptr()), ctypes.c_long(size)),
        )
        cells = [*(f"{size / taken / 1e9:.1f}" for taken in times), f"{times[2] / times[1]:.0%}"]
        print(f"| Batch of {batch} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
