"""Runs the GPU tests under compute-sanitizer. Other arguments go to pytest, to choose tests."""

import argparse
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
TESTS_IN_A_BATCH = 8
# A sanitizer finds its process by port.
FIRST_PORTS, PORTS_OF_A_RUN = {"racecheck": 20000, "memcheck": 26000}, 12

# racecheck faults in the libraries' tensor-core kernels unless it checks them too, so it cannot be
# held to Kiln's. It can skip PyTorch's own, and float32 products.
SKIPPED_KERNELS = [
    "2at6native",
    "f32f32_f32f32",
    "sgemm",
    "gemv",
    "gemmSN",
    "gemmk1",
    "splitKreduce",
]
OPTIONS = {
    "racecheck": [f"--kernel-name-exclude=kns={part}" for part in SKIPPED_KERNELS],
    "memcheck": ["--kernel-name=kns=kiln_", "--report-api-errors=no"],
}
# racecheck takes 6 ms or more a launch. These call one program thousands of times.
REPETITIVE = re.compile("threads_replay|sixteen_threads|over_10000_calls|sizes_that_recur")
LAUNCHES_OF_REPETITIVE = 2000
# The others run without PyTorch's caching allocator, so that each tensor has bounds of its own.
NEED_GRAPHS = re.compile("test_cuda_graphs|each_replay|users_capture|routed_loss|endurance|jobs")
# A sanitizer that follows child processes hangs, so these start a sanitizer for each child.
IN_CHILDREN = re.compile("from_a_warm_cache|test_export_from_cpp|while_nvrtc")
# Their kernels are checked, but a sanitizer displaces the profiler and takes memory at each launch.
MAY_FAIL = re.compile("profiler_shows_kernels|memory_is_flat")
# Its kernel stops at an assertion on purpose, which memcheck reports.
LEFT_OUT = "test_bad_index_on_a_gpu"
ALONE = [REPETITIVE, IN_CHILDREN, MAY_FAIL, re.compile("test_jobs|deep_backward")]

# Lines of a log. It has no summary if the process never used the GPU.
ENDING = re.compile(r"^(\w+ SUMMARY: |Target application terminated before first).*", re.M)
REMARK = re.compile(r"^(COMPUTE-SANITIZER|Target application returned|Tracking kernels).*", re.M)


def batches(tests: list[str]) -> list[list[str]]:
    """Tests that can share a process. The long ones are alone, and come first."""
    alone = [test for test in tests if any(kind.search(test) for kind in ALONE)]
    result = [[test] for test in alone]
    for _, group in itertools.groupby(
        (test for test in tests if test not in alone),
        key=lambda test: (test.partition("::")[0], bool(NEED_GRAPHS.search(test))),
    ):
        alike = list(group)
        count = -(-len(alike) // TESTS_IN_A_BATCH)
        result += [alike[k::count] for k in range(count)]
    return result


def findings(log: str) -> list[str]:
    """All that a sanitizer says, but for races within the libraries' kernels."""
    text = re.sub(r"^=+ ?", "", log, flags=re.M)
    text, endings = ENDING.subn("", REMARK.sub("", text))
    found = [
        report
        for report in map(str.strip, text.split("\n\n"))
        if report and ("kiln_" in report or not re.match(r"\w+: Race reported", report))
    ]
    return found if endings else [*found, "The sanitizer did not finish."]


@dataclass(frozen=True)
class Run:
    tool: str
    tests: list[str]
    folder: Path
    port: int

    def is_(self, kind: re.Pattern[str]) -> bool:
        return bool(kind.search(self.tests[0]))

    def sanitizer(self) -> list[str]:
        is_cut_short = self.tool == "racecheck" and self.is_(REPETITIVE)
        return [
            "compute-sanitizer",
            f"--tool={self.tool}",
            *OPTIONS[self.tool],
            f"--launch-count={LAUNCHES_OF_REPETITIVE if is_cut_short else 0}",
            f"--log-file={self.folder}/%p.log",
            f"--port={self.port}",
            "--print-limit=0",
            "--launch-timeout=0",
            "--require-cuda-init=no",
            "--target-processes=application-only",
            "--show-backtrace=no",  # Backtraces change which calls kiln.compile replays.
        ]

    def problems(self) -> list[str]:
        self.folder.mkdir()
        command, environment = [*PYTEST, "-v", *self.tests], os.environ | {"OMP_NUM_THREADS": "1"}
        if self.tool == "memcheck" and not self.is_(NEED_GRAPHS):
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        if self.tool == "racecheck":  # It loses track of launches from several threads.
            environment["KILN_TEST_ONE_THREAD"] = "1"
        if self.is_(IN_CHILDREN):
            environment["KILN_TEST_LAUNCHER"] = shlex.join(self.sanitizer())
        else:
            command = self.sanitizer() + command
        with (self.folder / "pytest.txt").open("w") as output:
            done = subprocess.run(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
        logs = [log.read_text() for log in self.folder.glob("*.log")] or [""]
        found = [report for log in logs for report in findings(log)]
        return [*found, "Tests failed."] if done.returncode and not self.is_(MAY_FAIL) else found


def is_clean(run: Run) -> bool:
    problems = run.problems()
    print("\n".join([f"{run.folder}: {'FAILED' if problems else 'clean'}", *problems]), flush=True)
    return not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tool", choices=OPTIONS, help="only this one")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--logs", help="where to make the folder for the logs")
    options, choice = parser.parse_known_args()
    if not shutil.which("compute-sanitizer") or not torch.cuda.is_available():
        sys.exit("This needs a GPU, and compute-sanitizer on the PATH.")
    collect = [*PYTEST, "--collect-only", "-q", "-m", "cuda", *choice]
    listed = subprocess.run(collect, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if listed.returncode:
        sys.exit(listed.stdout)
    found = re.findall(r"^tests/\S+::.*", listed.stdout, re.M)
    tests = [test for test in found if LEFT_OUT not in test]
    logs = Path(tempfile.mkdtemp(prefix="kiln-sanitizer-", dir=options.logs)).resolve()
    runs = [
        Run(tool, batch, logs / f"{tool}-{k}", FIRST_PORTS[tool] + PORTS_OF_A_RUN * k)
        for tool in ([options.tool] if options.tool else OPTIONS)
        for k, batch in enumerate(batches(tests))
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        clean = sum(pool.map(is_clean, runs))
    print(f"{clean} of {len(runs)} runs are clean, over {len(tests)} tests.")
    sys.exit(clean < len(runs))


if __name__ == "__main__":
    main()
