"""Times the inference workloads with their weights taken for constants, under Inductor and Kiln.

It runs on the CPU, beside ONNX Runtime and OpenVINO. They need `pip install --group peers`.
ONNX Runtime has no bfloat16 there, and OpenVINO narrows a float32 model itself.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import kiln
import report
import torch
import turns
import workloads
from measure import describe_machine
from race_packages import Exportable
from results import BACKEND, Result
from workload_kinds import Workload

NAMES = [name for name in workloads.WORKLOADS if not name.endswith("_train")]
PEERS = {"inductor": "Inductor", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
COLUMNS = [
    *(
        report.Column(f"{title} ms", report.figure(runner, "ms"), "{:.2f}")
        for runner, title in (PEERS | {BACKEND: "Back end", "kiln": "Kiln"}).items()
    ),
    *(
        report.Column(f"Over {title}", report.gain_over(runner, "ms"), "{:.2f}x")
        for runner, title in PEERS.items()
    ),
    report.Column("Kiln error", report.figure("kiln", "error"), "{:.1e}", False),
]
ROUNDS = 9
# Long enough for the last runner's threads to stop spinning.
PAUSE_SECONDS = 0.3

Runners = dict[str, Callable[[], Any]]


def onnx_runners(work: Workload, folder: str) -> Runners:
    import onnxruntime
    import openvino

    path, threads = f"{folder}/model.onnx", torch.get_num_threads()
    torch.onnx.export(Exportable(work).eval(), work.inputs, path, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), work.inputs, strict=True)}
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return {
        "onnxruntime": lambda: session.run(None, feed)[0],
        "openvino": lambda: compiled(feed)[0],
    }


def narrowing_runners(name: str) -> Runners:
    import openvino

    work = workloads.build(name, "cpu")
    model = openvino.convert_model(torch.export.export(Exportable(work).eval(), work.inputs))
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    return {"openvino": lambda: compiled([x.numpy() for x in work.inputs])[0]}


def seconds(runner: Callable[[], Any]) -> float:
    time.sleep(PAUSE_SECONDS)
    runner()
    start = time.perf_counter()
    runner()
    return time.perf_counter() - start


@torch.no_grad()
def race(name: str, args: argparse.Namespace, lock: int) -> Result:
    dtype = torch.bfloat16 if args.bfloat16 else torch.float32
    work, frozen = workloads.build(name, "cpu", dtype), {"freezing": True}
    expected = work.forward(*work.inputs)
    result = Result(machine=describe_machine("cpu", expected.dtype))
    # Dynamo must know too, or it passes the weights as inputs.
    with tempfile.TemporaryDirectory() as folder, torch._inductor.config.patch(frozen):
        runners = narrowing_runners(name) if args.bfloat16 else onnx_runners(work, folder)
        forwards = {"kiln": kiln.compile(work.forward, options=frozen)}
        if not args.no_dynamo:
            forwards["inductor"] = torch.compile(work.forward, mode="reduce-overhead")
            forwards[BACKEND] = torch.compile(work.forward, backend="kiln", options=frozen)
        runners |= {key: functools.partial(f, *work.inputs) for key, f in forwards.items()}
        for key, runner in runners.items():
            for _ in range(4):
                difference = torch.as_tensor(runner()).float() - expected
            result.figures[key] = {"error": (difference.norm() / expected.float().norm()).item()}
        turns.take_over(lock)
        rounds = [[seconds(runner) for runner in runners.values()] for _ in range(ROUNDS)]
    for key, times in zip(runners, zip(*rounds, strict=True), strict=True):
        result.figures[key]["ms"] = statistics.median(times) * 1e3
    print(name, {key: result.figures[key] for key in runners}, file=sys.stderr)
    return result


def race_in_turn(args: argparse.Namespace, name: str) -> Result:
    with turns.sharing() as lock:
        return race(name, args, lock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--no-dynamo", action="store_true", help="no Inductor and no back end")
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, max_tasks_per_child=1) as pool:
        races = pool.map(functools.partial(race_in_turn, args), args.workloads)
        measured = dict(zip(args.workloads, races, strict=True))
    print(report.render(measured, {"Frozen": COLUMNS}))


if __name__ == "__main__":
    main()
