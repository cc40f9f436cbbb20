"""Runs the reference workloads under eager, Inductor and Kiln, and updates docs/performance.md.

Exits non-zero if anything but a matrix product, a convolution or attention falls back to PyTorch,
or if Kiln's error is too large. From 1e-4 up, float32 gradients must be at most twice as far from
float64's as eager's are, and any other error at most 1.5 times Inductor's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import report
import results
import turns
from workloads import SUITES

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "performance.md"
CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "KILN_CACHE_DIR")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="by default, the whole suite")
    parser.add_argument(
        "--suite", choices=SUITES, default="reference", help="only the default writes docs"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument(
        "--results",
        type=Path,
        help="JSON lines to append to; a workload's latest run counts "
        "(default: benchmarks/results/DEVICE.jsonl, or none with --quick or --run-time)",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--report-only", action="store_true", help="only read the results file")
    mode.add_argument("--quick", action="store_true", help="only Kiln and eager; writes no docs")
    mode.add_argument("--run-time", action="store_true", help="only one table; writes no docs")
    parser.add_argument("--bfloat16", action="store_true", help="on the CPU, with one of those two")
    parser.add_argument("--profile", action="store_true", help="with --quick: profile a Kiln step")
    args = parser.parse_args()
    args.names = list(SUITES[args.suite])
    if unknown := [name for name in args.workloads if name not in args.names]:
        parser.error(f"unknown workload {unknown[0]}; choose from {', '.join(args.names)}")
    if args.profile and not args.quick:
        parser.error("--profile needs --quick")
    if args.bfloat16 and not (args.quick or args.run_time):
        parser.error("--bfloat16 needs --quick or --run-time")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if args.jobs > 1 and args.device == "cpu":
        parser.error("--jobs is for a GPU: on the CPU, each process spins a thread on every core")
    return args


def run_sharing_machine(command: list[str], environment: dict[str, str]) -> int:
    """The process inherits the lock, so that no wait for it is charged to start-up."""
    with turns.sharing() as lock:
        return subprocess.call([*command, f"--lock={lock}"], env=environment, pass_fds=[lock])


def stages(args: argparse.Namespace) -> Sequence[str]:
    if args.quick:
        return "quick", "whole_output"
    return ("run_time",) if args.run_time else results.STAGES


def measure_workload(args: argparse.Namespace, run: str, workload: str) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        environment = os.environ | {name: f"{caches}/{name.lower()}" for name in CACHE_VARIABLES}
        for stage in stages(args):
            if stage == "graphs_memory" and args.device != "cuda":
                continue
            if stage == "whole_output" and not workload.endswith("_train"):
                continue
            key = results.Key(run, args.device, workload, stage)
            command = [sys.executable, str(HERE / "measure.py"), str(args.results), *key]
            command += ["--profile"] * args.profile + ["--bfloat16"] * args.bfloat16
            began = time.perf_counter()
            status = run_sharing_machine(command, environment)
            print(f"{workload} {stage}: {time.perf_counter() - began:.0f} s", file=sys.stderr)
            if status != 0:
                results.append(args.results, key, failure=f"{stage} exited with status {status}")
                return


def measure(args: argparse.Namespace) -> None:
    run = datetime.now().astimezone().isoformat()
    names = list(dict.fromkeys(args.workloads or args.names))
    args.results.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        # In waves, or a workload that is ready to be timed would keep waiting for fresh compiles.
        for first in range(0, len(names), args.jobs):
            wave = names[first : first + args.jobs]
            list(pool.map(lambda name: measure_workload(args, run, name), wave))


def publish(args: argparse.Namespace) -> int:
    recorded = results.load(args.results, args.device) if args.results.exists() else {}
    latest = {name: recorded[name] for name in args.names if name in recorded}
    if not latest:
        sys.exit(f"{args.results} holds no results for {args.device}")
    print(report.render(latest, report.RUN_TIME if args.run_time else report.TABLES), flush=True)
    if args.suite == "reference" and not (args.quick or args.run_time):
        report.write_section(PAGE, args.device, report.render(latest, report.PAGE_TABLE))
    problems = [
        f"{name}: {problem}"
        for name in args.workloads or latest
        for problem in report.problems(latest.get(name, results.Result()))
    ]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) if args.quick or args.run_time else HERE / "results"
        args.results = args.results or folder / f"{args.device}.jsonl"
        if not args.report_only:
            measure(args)
        return publish(args)


if __name__ == "__main__":
    sys.exit(main())
