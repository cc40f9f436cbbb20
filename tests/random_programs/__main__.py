"""Runs many random programs: PYTHONPATH=tests python -m random_programs 0 20000 --jobs 2"""

import argparse
import multiprocessing
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
from harness import MACHINES, Machine
from random_programs.check import report, through_capture, through_dynamo
from random_programs.generate import generate


def run(seed, machine):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    route = through_dynamo if seed % 16 == 0 else through_capture
    try:
        text = report(generate(seed), Machine(machine), route)
    except LookupError:
        return "PyTorch cannot trace"
    if text:
        print(f"seed {seed} {route.__name__}\n{text}\n", flush=True)
    return "failed" if text else "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--machine", choices=[*MACHINES, "wide emulator"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    seeds, outcomes = range(args.first, args.end), Counter()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        for outcome in pool.map(run, seeds, [args.machine] * len(seeds), chunksize=10):
            outcomes[outcome] += 1
            if outcomes.total() % 500 == 0 or outcomes.total() == len(seeds):
                print(dict(outcomes), flush=True)
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
