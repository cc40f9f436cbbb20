"""Exports, inspects, runs and times .kiln packages, and looks after Kiln's set-up."""

import argparse
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import kiln
from kiln import _native
from kiln._base import environment
from kiln._loading import tensor_files
from kiln._loading.load import LoadedModel
from kiln._loading.summary import open_package, summarize


def _inputs(model: LoadedModel, files: Sequence[str]) -> list[Any]:
    """A tensor without a name is the first input that has none yet."""
    names, given = model.input_names, dict[str, Any]()
    for text in files:
        name, _, rest = text.partition("=")
        is_named = bool(rest) and name in names
        content = tensor_files.read(Path(rest if is_named else text))
        if isinstance(content, Mapping):
            given.update(content)
        elif is_named:
            given[name] = content
        else:
            for item in content if isinstance(content, list | tuple) else [content]:
                given[next((own for own in names if own not in given), text)] = item
    if given.keys() != set(names):
        raise kiln.KilnError(f"the model takes {names}, but the files give {list(given)}")
    return model.place([given[name] for name in names])


def _export(args: argparse.Namespace) -> None:
    print(
        kiln.export(
            args.program, path=args.output or args.program.with_suffix(".kiln"), target=args.target
        )
    )


def _inspect(args: argparse.Namespace) -> None:
    print(summarize(open_package(args.package), args.package))


def _run(args: argparse.Namespace) -> None:
    write = args.output and tensor_files.writer_for(args.output)
    model = kiln.load(args.package)
    outputs = dict(zip(model.output_names, model.run(_inputs(model, args.inputs)), strict=True))
    if write:
        write(args.output, outputs)
    for name, tensor in outputs.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        print(f"{name}: {dtype} {list(tensor.shape)}" if write else f"{name}: {tensor}")


def _bench(args: argparse.Namespace) -> None:
    model = kiln.load(args.package)
    inputs = _inputs(model, args.inputs) if args.inputs else model.example_inputs()

    def milliseconds() -> float:
        start = time.perf_counter()
        if any(getattr(output, "is_cuda", False) for output in model.run(inputs)):
            sys.modules["torch"].cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    times = [milliseconds() for _ in range(4 + max(args.runs, 1))][4:]
    print(
        f"median {statistics.median(times):.3f} ms, best {min(times):.3f} ms, of {len(times)} runs"
    )


def _doctor(_: argparse.Namespace) -> None:
    from kiln._inspection import doctor

    doctor.examine()


def _cache(args: argparse.Namespace) -> None:
    folder, clears = environment.cache_folder(), args.task == "clear"
    entries, size, warning = _native.survey_cache(folder, clears)
    if warning:
        raise kiln.KilnError(warning)
    amount = f"{entries} entries, {size / 2**20:.1f}"
    most = environment.cache_bytes() >> 20
    print(f"{folder}: removed {amount} MiB" if clears else f"{folder}: {amount} of {most} MiB")


def _replay(args: argparse.Namespace) -> None:
    parts, *_ = _native.Compiler().replay(args.reproducer.read_bytes())
    steps = sum(len(program.steps()) for program, *_ in parts)
    print(f"It compiles, to {steps} steps. This build does not have the fault.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("kiln", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    export = commands.add_parser("export", help="compile a .pt2 file into a package")
    export.add_argument("program", type=Path, help="as torch.export.save wrote it")
    export.add_argument("-o", "--output", type=Path)
    export.add_argument("--target", action="append", help="such as x86-64-v3, native or sm_90")
    export.set_defaults(action=_export)
    inspect = commands.add_parser("inspect", help="show a package's inputs, outputs and needs")
    inspect.set_defaults(action=_inspect)
    run = commands.add_parser("run", help="run a package on tensors from files")
    run.add_argument(
        "-o", "--output", type=Path, help=f"a file that ends in {tensor_files.ENDINGS}"
    )
    run.set_defaults(action=_run)
    bench = commands.add_parser("bench", help="time a package, on zeros if no files are given")
    bench.add_argument("--runs", type=int, default=20)
    bench.set_defaults(action=_bench)
    for command in (inspect, run, bench):
        command.add_argument("package", type=Path)
    for command in (run, bench):
        command.add_argument("inputs", nargs="*", help=f"[NAME=]FILE, in {tensor_files.ENDINGS}")
    check = commands.add_parser(
        "doctor", help="check PyTorch, the compilers, the GPU and the cache"
    )
    check.set_defaults(action=_doctor)
    cache = commands.add_parser("cache", help="show or clear the cache")
    cache.add_argument("task", nargs="?", choices=["show", "clear"], default="show")
    cache.set_defaults(action=_cache)
    replay = commands.add_parser("replay", help="compile the reproducer of an internal error")
    replay.add_argument("reproducer", type=Path)
    replay.set_defaults(action=_replay)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.action(args)
    except (RuntimeError, OSError, ValueError) as error:
        print(f"kiln: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
