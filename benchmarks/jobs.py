"""Whole jobs under eager and Kiln, each in a new process with empty caches, one at a time."""

import argparse
import contextlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import kiln
import report
import torch
import turns
from job_programs import JOBS
from measure import describe_machine
from results import GRAPHS, Figures, Result
from run import CACHE_VARIABLES, PAGE

COLUMNS = [
    report.Column("Eager total s", report.figure("eager", "total_s"), "{:.1f}", False),
    report.Column("Kiln total s", report.figure("kiln", "total_s"), "{:.1f}", False),
    report.Column("Speed-up in all", report.gain_over("eager", "total_s"), "{:.2f}x"),
    report.Column("Eager settled ms", report.figure("eager", "ms"), "{:.2f}", False),
    report.Column("Kiln settled ms", report.figure("kiln", "ms"), "{:.2f}", False),
    report.Column("Once settled", report.gain_over("eager", "ms"), "{:.2f}x"),
    report.Column("Over Inductor", report.gain_over("inductor", "ms"), "{:.2f}x"),
    report.Column("Over reduce-overhead", report.gain_over(GRAPHS, "ms"), "{:.2f}x"),
    report.Column("Eager MiB", report.figure("eager", "peak_mib"), "{}", False),
    report.Column("Kiln MiB", report.figure("kiln", "peak_mib"), "{}", False),
    report.Column("Programs", report.figure("kiln", "programs"), "{}", False),
    report.Column("Error", report.figure("kiln", "error"), "{:.1e}", False),
]
# Inductor cannot differentiate twice, so `physics` runs only when it is named.
IN_TABLE = [name for name in JOBS if name != "physics"]


def compile_with(runner: str, subject: Any) -> Any:
    if runner in ("eager", "kiln"):
        return kiln.compile(subject) if runner == "kiln" else subject
    if not isinstance(subject, torch.nn.Module):
        return torch.compile(subject, mode=GRAPHS if runner == GRAPHS else None)
    # So that `generate` calls it.
    subject.forward = compile_with(runner, subject.forward)
    return subject


def measure(
    name: str, device: str, runner: str, share: float, is_total_timed: bool
) -> tuple[Figures, list[float]]:
    """The values are those of the first and the last step."""
    job, gpu = JOBS[name], device == "cuda"
    count = max(round((job.gpu_steps if gpu else job.cpu_steps) * share), 2)

    def run(times: int) -> tuple[list[float], float]:
        began = time.perf_counter()
        values = [step() for _ in range(times)]
        return [float(values[0]), float(values[-1])], time.perf_counter() - began

    with contextlib.ExitStack() as stack:
        caches = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.update({variable: f"{caches}/{variable}" for variable in CACHE_VARIABLES})
        lock = stack.enter_context(turns.sharing())
        random.seed(0)
        torch.manual_seed(0)
        step = job.build(lambda subject: compile_with(runner, subject), gpu)
        if is_total_timed:
            turns.take_over(lock)
        values, total = run(count)
        turns.take_over(lock)
        further = max(count // 4, 2)
        figures = {"ms": run(further)[1] / further * 1e3} | (
            {"total_s": total} if is_total_timed else {}
        )
    figures |= {key: kiln.stats()[key] for key in ("programs", "eager_runs", "not_replayed")}
    figures |= {"peak_mib": torch.cuda.max_memory_reserved() >> 20} if gpu else {}
    print(name, runner, figures, values, file=sys.stderr, flush=True)
    return figures, values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=IN_TABLE, help=", ".join(JOBS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--peers", nargs="*", default=[], choices=["inductor", GRAPHS])
    parser.add_argument("--jobs", type=int, default=1, help="processes that set up at once")
    parser.add_argument("--share", type=float, default=1, help="of the steps; writes no docs")
    parser.add_argument("--settled", action="store_true", help="all compile at once; no totals")
    args = parser.parse_args()
    machine = describe_machine(
        args.device, torch.bfloat16 if args.device == "cuda" else torch.float32
    )
    runners, spawn = ["eager", "kiln", *args.peers], multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, max_tasks_per_child=1) as pool:
        runs = {
            name: {
                own: pool.submit(measure, name, args.device, own, args.share, not args.settled)
                for own in runners
            }
            for name in args.names
        }
    measured = {name: Result(machine=machine) for name in runs}
    for name, result in measured.items():
        values = {}
        for runner, run in runs[name].items():
            result.figures[runner], values[runner] = run.result()
        ours, eagers = (torch.tensor(values[runner]).double() for runner in ("kiln", "eager"))
        result.figures["kiln"]["error"] = ((ours - eagers) / eagers).abs().max().item()
    table = report.render(measured, {"Jobs": COLUMNS})
    print(table)
    if args.share == 1 and not args.settled and args.names == IN_TABLE:
        report.write_section(PAGE, f"{args.device} jobs", table)


if __name__ == "__main__":
    main()
