"""The reference workloads with a symbolic batch and length, beside their fixed-size programs."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import kiln
import report
import torch
import turns
from measure import Bench, describe_machine
from results import Result
from workloads import WORKLOADS

COLUMNS = [
    report.Column("Fixed ms", report.figure("kiln", "ms"), "{:.2f}"),
    report.Column("Symbolic ms", report.figure("symbolic", "ms"), "{:.2f}"),
    report.Column("Symbolic, over fixed", report.gain_over("symbolic", "ms"), "{:.2f}x"),
]


def measure(name: str, device: str) -> Result:
    with turns.sharing() as lock:
        bench = Bench(name, device)
        bench.forwards = {"kiln": kiln.compile(bench.work.forward, dynamic=False)}
        bench.seconds("kiln", 4)
        for x in bench.work.inputs:
            for dim in range(1 if x.is_floating_point() else x.dim()):
                torch._dynamo.maybe_mark_dynamic(x, dim)
        bench.forwards["symbolic"], bench.figures["symbolic"] = kiln.compile(bench.work.forward), {}
        for runner in bench.forwards:
            bench.seconds(runner, 6)
        turns.take_over(lock)
        bench.record_run_times()
    return Result("", describe_machine(device, bench.dtype()), "", bench.figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    args = parser.parse_args()
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawning, max_tasks_per_child=1) as pool:
        runs = {name: pool.submit(measure, name, args.device) for name in args.workloads}
    print(report.render({name: run.result() for name, run in runs.items()}, {"Sizes": COLUMNS}))


if __name__ == "__main__":
    main()
