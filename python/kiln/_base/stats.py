"""Counts what Kiln has done in this process."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from kiln import _native
from kiln._base import locks

# The one that torch.compile uses.
compiler = _native.Compiler()

_lock = locks.new_lock()
_counts: Counter[str] = Counter()
_fallbacks: Counter[str] = Counter()
_not_replayed: Counter[str] = Counter()
_seconds: defaultdict[str, float] = defaultdict(float)

_COUNTS = (
    "programs",
    "compiled_runs",
    "eager_runs",
    "kernels_compiled",
    "cache_hits",
    "kernel_steps",
)


def stats() -> dict[str, Any]:
    """What Kiln has compiled and run in this process.

    programs: graphs compiled; forward and backward are one each.
    compiled_runs, eager_runs: calls that ran a program, and calls left to PyTorch whole,
        as each recorded one is.
    kernels_compiled, cache_hits: distinct kernels of each program that were built, and reused.
    kernel_steps: program steps that launch one of Kiln's kernels.
    fallbacks: for each op, the program steps that hand it to PyTorch.
    hand_overs: always empty, since kiln.compile leaves no call to torch.compile.
    not_replayed: for each reason, the kinds of call that run in Python, around compiled modules.
    graph_segments, graph_captures, graph_replays: runs of steps that have become CUDA graphs, the
        graphs captured for them, and their launches.
    compile_seconds: by stage; "toolchain" is the C compiler and NVRTC.
    """
    with _lock:
        counts = {name: _counts[name] for name in _COUNTS}
        native = ("compiled_runs", "graph_segments", "graph_captures", "graph_replays")
        counts |= {name: _counts[name] + n for name, n in zip(native, compiler.counts, strict=True)}
        return counts | {
            "fallbacks": dict(_fallbacks),
            "hand_overs": {},
            "not_replayed": dict(_not_replayed),
            "compile_seconds": dict(_seconds),
        }


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


def count_fallbacks(ops: Iterable[str]) -> None:
    with _lock:
        _fallbacks.update(ops)


def count_not_replayed(reason: str) -> None:
    with _lock:
        _not_replayed[reason] += 1


def add_seconds(stages: Iterable[tuple[str, float]]) -> None:
    with _lock:
        for stage, seconds in stages:
            _seconds[stage] += seconds
