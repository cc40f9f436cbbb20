"""Races Hopper's generated products and attention against cuBLASLt, cuDNN and Inductor."""

import argparse
import functools
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import kiln
import torch
import torch._functorch.config
import torch.nn.functional as F
import turns
from kiln import _native
from kiln._compile.api import Recipe
from measure import describe_machine
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

# The rows, width and inner width of the workloads' layers.
LAYERS = [
    (128, 768, 3072),
    (1024, 2048, 8192),
    (4096, 512, 2048),
    (6304, 768, 3072),
    (8192, 768, 3072),
    (8192, 2048, 8192),
    (25216, 384, 1536),
]
EPILOGUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "GELU": lambda y, _: F.gelu(y),
    "ReLU": lambda y, _: F.relu(y),
    "a gate": lambda y, other: F.silu(y) * other,
}
LENGTH, ROUNDS, REPEATS = 4096, 9, 10

Runner = Callable[[], Any]
# By kind and case: Kiln's runner, and the peer's.
Races = dict[tuple[str, str], tuple[Runner, Runner]]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def repeated(runner: Runner) -> Runner:
    def run() -> None:
        for _ in range(REPEATS):
            runner()

    run()
    return run


def as_graph(runner: Runner) -> Runner:
    """The host takes longer to start a small product than the GPU does to finish it."""
    run, graph, before = repeated(runner), torch.cuda.CUDAGraph(), kiln.stats()
    with torch.cuda.graph(graph):
        run()
    assert kiln.stats()["eager_runs"] == before["eager_runs"]
    # The graph reads the runner's tensors, so that must stay alive.
    return lambda _kept=runner: graph.replay()


def epilogue_race(epilogue: Callable[..., Tensor], *given: Tensor) -> tuple[Runner, Runner] | None:
    """Gives nothing where selection keeps the library."""
    whole = kiln.compile(lambda x, weight, other: epilogue(F.linear(x, weight), other))
    [program] = kiln.explain(whole)(*given).programs
    if not all(step.is_kernel for step in program.steps):
        return None
    following = kiln.compile(lambda y, other: epilogue(y, other))
    return (
        as_graph(lambda: whole(*given)),
        as_graph(lambda: following(F.linear(*given[:2]), given[2])),
    )


def products(rows: int, width: int, inner: int) -> Races:
    races: Races = {}
    recipe = Recipe(True, False, "default", {}, _native.Compiler.generating_products())
    for depth, columns in ((width, width), (width, inner), (inner, width)):
        given, case = (randn(rows, depth), randn(columns, depth)), f"{rows}x{depth}x{columns}"
        own = functools.partial(recipe.apply(lambda x, weight: F.linear(x, weight)), *given)
        library = functools.partial(F.linear, *given)
        races["Plain products, over cuBLASLt", case] = as_graph(own), as_graph(library)
    for name, epilogue in EPILOGUES.items():
        race = epilogue_race(epilogue, randn(rows, width), randn(inner, width), randn(rows, inner))
        if race:
            kind = "Chosen epilogues, over the library and a kernel"
            races[kind, f"{rows}x{width}x{inner}, {name}"] = race
    return races


def passes(kind: str, case: str, width: int, *functions: Callable[..., Tensor]) -> Races:
    given = [randn(2, 2048 // width, LENGTH, width).requires_grad_() for _ in range(3)]
    gradient, forwards, backwards = torch.randn_like(given[0]), [], []
    # Dynamo changes state that Kiln guards, so the first is warmed up again.
    for function in (*functions, functions[0]):
        for _ in range(3):
            torch.autograd.grad(function(*given), given, gradient)
    for function in functions:
        forwards.append(repeated(functools.partial(function, *given)))
        backward = functools.partial(torch.autograd.grad, function(*given), given, gradient, True)
        backwards.append(repeated(backward))
    return {
        (kind, f"{case}, forward"): (forwards[0], forwards[1]),
        (kind, f"{case}, backward"): (backwards[0], backwards[1]),
    }


def causal(width: int) -> Races:
    def attend(*given: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*given, is_causal=True)

    own = kiln.compile(attend, fullgraph=True)
    return passes("Causal attention, over cuDNN", f"width {width}", width, own, attend)


def flex(case: str) -> Races:
    documents = torch.arange(LENGTH, device="cuda") // 1500
    is_seen = {
        "window": lambda _b, _h, query, key: (key <= query) & (query - key < 1024),
        "documents": lambda _b, _h, q, key: (key <= q) & (documents[q] == documents[key]),
        "cap": lambda _b, _h, query, key: key <= query,
    }[case]
    blocks = create_block_mask(is_seen, None, None, LENGTH, LENGTH, "cuda")
    capped = (lambda score, *_: 30 * torch.tanh(score / 30)) if case == "cap" else None

    def attend(*given: Tensor) -> Any:
        return flex_attention(*given, capped, blocks)

    torch._functorch.config.donated_buffer = False  # Each backward is repeated.
    compiled = kiln.compile(attend, fullgraph=True), torch.compile(attend)
    return passes("flex_attention, over Inductor's", case, 128, *compiled)


def all_flex() -> Races:
    """They take turns, since Kiln's first calls are eager's, which store all scores."""
    return flex("window") | flex("documents") | flex("cap")


def microseconds(runner: Runner) -> float:
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    runner()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / REPEATS


def race(prepare: Callable[[], Races]) -> dict[tuple[str, str], list[float]]:
    with turns.sharing() as lock:
        races = prepare()
        turns.take_over(lock)
        before = kiln.stats()["eager_runs"]
        rounds = {
            key: [list(map(microseconds, runners)) for _ in range(ROUNDS)]
            for key, runners in races.items()
        }
        assert kiln.stats()["eager_runs"] == before
    return {
        key: list(map(statistics.median, zip(*own, strict=True))) for key, own in rounds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    tasks = [functools.partial(products, *layer) for layer in LAYERS]
    tasks += [functools.partial(causal, width) for width in (64, 128)]
    tasks.insert(0, functools.partial(all_flex))  # It takes longest.
    spawning, kinds = multiprocessing.get_context("spawn"), {}
    with ProcessPoolExecutor(parser.parse_args().jobs, spawning, max_tasks_per_child=1) as pool:
        for times in pool.map(race, tasks):
            for (kind, case), (ours, theirs) in times.items():
                kinds.setdefault(kind, []).append(theirs / ours)
                print(f"{kind}: {case}: {ours:.1f} and {theirs:.1f} µs, {theirs / ours:.2f}x")
    print(f"\n{describe_machine('cuda', torch.bfloat16)}.")
    for kind, gains in kinds.items():
        print(f"{kind}: median {statistics.median(gains):.2f}x, least {min(gains):.2f}x")


if __name__ == "__main__":
    main()
