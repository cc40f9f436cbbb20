"""Packages the inference workloads with Kiln and with AOTInductor, and runs both from C++."""

import argparse
import multiprocessing
import os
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
import workloads
from measure import describe_machine
from results import Result
from run import CACHE_VARIABLES, HERE, PAGE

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


class Exportable(torch.nn.Module):
    def __init__(self, work: workloads.Workload) -> None:
        super().__init__()
        self.model, self.step = work.model, work.forward

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.step(*inputs)


def export_minilm(device: str) -> tuple[workloads.Workload, torch.export.ExportedProgram]:
    """Exported at other sizes than it runs at. A GPU gets random weights, as the workloads do."""
    if device == "cuda":
        config = hf.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
        model = hf.BertModel(config).to(device, torch.bfloat16).eval()
    else:
        model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def padded(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1))
        return torch.randint(999, 30000, mask.shape).to(device), mask.long().to(device)

    work = workloads.Workload(model, lambda *x: model(*x).last_hidden_state, padded(8, 100), False)
    sizes = {0: torch.export.Dim("batch", max=256), 1: torch.export.Dim("length", max=512)}
    shapes = ((sizes, sizes),)
    return work, torch.export.export(Exportable(work), padded(4, 64), dynamic_shapes=shapes)


@torch.no_grad()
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


def race(racer: Path, folder: Path, result: Result, inputs: list[str]) -> None:
    expected = torch.load(folder / "expected.pt")
    # AOTInductor's library does not say where libtorch is.
    paths = f"{Path(torch.__file__).parent}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    environment = os.environ | {"LD_LIBRARY_PATH": paths}
    said = subprocess.check_output([racer, folder, *inputs], text=True, env=environment)
    for line in said.splitlines():
        runner, ms = line.split()
        raw = bytearray((folder / f"{runner}.bin").read_bytes())
        difference = torch.frombuffer(raw, dtype=expected.dtype).float() - expected.flatten()
        error = difference.norm() / expected.float().norm()
        result.figures[runner].update(ms=float(ms), error=error.item())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--quick", action="store_true", help="only Kiln; writes no docs")
    args = parser.parse_args()
    measured: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as scratch:
        root, jobs = Path(scratch), dict[str, Any]()
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(args.jobs, spawn, max_tasks_per_child=1) as pool:
            built = pool.submit(build_racer, root)
            for name in args.workloads:
                (root / name).mkdir()
                jobs[name] = pool.submit(package, name, args.device, root / name, not args.quick)
        built.result()
        for name, job in jobs.items():
            try:
                result, inputs = job.result()
                race(root / "race", root / name, result, inputs)
            except Exception as error:
                print(f"{name} failed: {error!r}", file=sys.stderr)
                continue
            measured[name] = result
            print(name, result.figures["kiln"], result.figures["inductor"], file=sys.stderr)
    table = report.render(measured, {"Packages": COLUMNS})
    print(table)
    if not args.quick and list(measured) == NAMES:
        report.write_section(PAGE, f"{args.device} packages", table)
    return 0 if len(measured) == len(jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
