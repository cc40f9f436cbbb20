"""Packages the inference workloads with Kiln and with AOTInductor, and runs both from C++.

It also times a new process up to its first result; on a GPU, only Kiln's. ONNX Runtime joins in
that if CMAKE_PREFIX_PATH leads to its C++ library, such as conda-forge's onnxruntime-cpp.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import kiln
import report
import torch
import transformers as hf
import turns
import workloads
from measure import describe_machine
from results import Result
from run import CACHE_VARIABLES, HERE
from workload_kinds import Workload

NAMES = [*(name for name in workloads.WORKLOADS if not name.endswith("_train")), "minilm_dynamic"]
COLUMNS = [
    report.Column("AOTInductor s", report.figure("inductor", "cold_s"), "{:.1f}"),
    report.Column("Kiln s", report.figure("kiln", "cold_s"), "{:.2f}"),
    report.Column("Compile speed-up", report.gain_over("inductor", "cold_s"), "{:.1f}x"),
    report.Column("AOTInductor ms", report.figure("inductor", "ms"), "{:.2f}"),
    report.Column("Kiln ms", report.figure("kiln", "ms"), "{:.2f}"),
    report.Column("Run speed-up", report.gain_over("inductor", "ms"), "{:.2f}x"),
    report.Column("AOTInductor error", report.figure("inductor", "error"), "{:.1e}", False),
    report.Column("Kiln error", report.figure("kiln", "error"), "{:.1e}", False),
]
FILES = {"inductor": "model.pt2", "onnxruntime": "model.onnx", "kiln": "model.kiln"}
PEERS = {"inductor": "AOTInductor", "onnxruntime": "ONNX Runtime"}
FIRST_SECONDS = [
    report.Column(f"First: {title} s", report.figure(runner, "first_s"), "{:.3f}")
    for runner, title in (PEERS | {"kiln": "Kiln"}).items()
]
FIRST_RESULT = [
    *FIRST_SECONDS,
    *(
        report.Column(f"Over {title}", report.gain_over(runner, "first_s"), "{:.1f}x")
        for runner, title in PEERS.items()
    ),
    report.Column("Kiln error", report.figure("kiln", "first_error"), "{:.1e}", False),
]


class Exportable(torch.nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.model, self.step = work.model, work.forward

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.step(*inputs)


def export_minilm(device: str) -> tuple[Workload, torch.export.ExportedProgram]:
    """Exported at other sizes than it runs at. A GPU gets random weights, as the workloads do."""
    if device == "cuda":
        config = hf.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
        model = hf.BertModel(config).to(device, torch.bfloat16).eval()
    else:
        model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def padded(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1))
        return torch.randint(999, 30000, mask.shape).to(device), mask.long().to(device)

    work = Workload(model, lambda *x: model(*x).last_hidden_state, padded(8, 100), False)
    sizes = {0: torch.export.Dim("batch", max=256), 1: torch.export.Dim("length", max=512)}
    shapes = ((sizes, sizes),)
    return work, torch.export.export(Exportable(work), padded(4, 64), dynamic_shapes=shapes)


@torch.no_grad()
@turns.sharing()
def package(name: str, device: str, folder: Path, has_peer: bool) -> tuple[Result, list[str]]:
    """In a new process. Also gives the inputs, as the C++ program takes them."""
    os.environ.update({variable: str(folder / variable) for variable in CACHE_VARIABLES})
    if name in workloads.WORKLOADS:
        work = workloads.build(name, device)
        program = torch.export.export(Exportable(work), work.inputs)
    else:
        work, program = export_minilm(device)
    expected = work.forward(*work.inputs).cpu()
    torch.save(expected, folder / "expected.pt")
    result, inputs = Result(machine=describe_machine(device, expected.dtype)), []
    for k, x in enumerate(work.inputs):
        x.cpu().flatten().view(torch.uint8).numpy().tofile(folder / f"{k}.in")
        inputs.append(f"{folder}/{k}.in:{'x'.join(map(str, x.shape))}")

    start = time.perf_counter()
    kiln.export(program, path=folder / "model.kiln", target="native")
    result.figures["kiln"]["cold_s"] = time.perf_counter() - start
    if has_peer:
        start, path = time.perf_counter(), str(folder / "model.pt2")
        try:
            torch._inductor.aoti_compile_and_package(program, package_path=path)
            result.figures["inductor"]["cold_s"] = time.perf_counter() - start
        except Exception as error:
            print(f"{name}: AOTInductor failed: {error!r}", file=sys.stderr)
    if has_peer and device == "cpu" and (folder.parent / "once_onnxruntime").exists():
        torch.onnx.export(program, (), folder / "model.onnx", verbose=False)
    print(name, result.figures["kiln"], result.figures["inductor"], file=sys.stderr)
    return result, inputs


def build_racer(folder: Path) -> None:
    prefixes = f"-DCMAKE_PREFIX_PATH={kiln.cmake_prefix_path()};{Path(torch.__file__).parent}"
    configure = [
        "-S",
        HERE / "cpp",
        "-B",
        folder,
        "-GNinja",
        "-DCMAKE_BUILD_TYPE=Release",
        prefixes,
    ]
    for command in (configure, ["--build", folder]):
        subprocess.run(["cmake", *command], check=True, stdout=sys.stderr)


def run_program(*command: Path | str) -> str:
    # AOTInductor's library needs libtorch on the path, and Kiln's needs cuBLASLt.
    site = Path(torch.__file__).parents[1]
    folders = [site / "torch/lib", *site.glob("nvidia/*/lib"), os.environ.get("LD_LIBRARY_PATH")]
    paths = ":".join(str(folder) for folder in folders if folder)
    return subprocess.check_output(command, text=True, env=os.environ | {"LD_LIBRARY_PATH": paths})


def error_of(output: Path, folder: Path) -> float:
    expected = torch.load(folder / "expected.pt")
    raw = bytearray(output.read_bytes())
    difference = torch.frombuffer(raw, dtype=expected.dtype).float() - expected.flatten()
    return float(difference.norm() / expected.float().norm())


def race(racer: Path, folder: Path, result: Result, inputs: list[str]) -> None:
    for line in run_program(racer, folder, *inputs).splitlines():
        runner, ms = line.split()
        result.figures[runner].update(
            ms=float(ms), error=error_of(folder / f"{runner}.bin", folder)
        )


def time_first_results(folder: Path, result: Result, inputs: list[str], device: str) -> None:
    """From a process's start to its end, with its files in the page cache."""
    times: dict[str, list[float]] = {
        key: []
        for key, file in FILES.items()
        if (folder / file).exists() and (device == "cpu" or key == "kiln")
    }
    for runner in [*times] * 5:
        (outputs := folder / runner).mkdir(exist_ok=True)
        start = time.perf_counter()
        run_program(folder.parent / f"once_{runner}", folder / FILES[runner], outputs, *inputs)
        times[runner].append(time.perf_counter() - start)
    for runner, seconds in times.items():
        [output] = (folder / runner).iterdir()
        figures = result.figures.setdefault(runner, {})
        figures.update(first_s=statistics.median(seconds), first_error=error_of(output, folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--quick", action="store_true", help="only Kiln")
    args = parser.parse_args()
    measured: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as scratch:
        root, jobs = Path(scratch), dict[str, Any]()
        build_racer(root)
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(args.jobs, spawn, max_tasks_per_child=1) as pool:
            for name in args.workloads:
                (root / name).mkdir()
                jobs[name] = pool.submit(package, name, args.device, root / name, not args.quick)
        for name, job in jobs.items():
            try:
                result, inputs = job.result()
                with turns.alone():
                    race(root / "race", root / name, result, inputs)
                    time_first_results(root / name, result, inputs, args.device)
            except Exception as error:
                print(f"{name} failed: {error!r}", file=sys.stderr)
                continue
            measured[name] = result
            print(name, *filter(None, result.figures.values()), file=sys.stderr)
    print(report.render(measured, {"Packages": COLUMNS, "First result": FIRST_RESULT}))
    return 0 if len(measured) == len(jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
