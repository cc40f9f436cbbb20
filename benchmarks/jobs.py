"""Three whole jobs on pretrained models, under eager, Inductor and Kiln, each in a new process."""

import argparse
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import kiln
import report
import torch
import transformers as hf
import turns
import workloads
from measure import describe_machine
from results import Figures, Result
from run import CACHE_VARIABLES, HERE, PAGE

sys.path.append(str(HERE.parent / "examples"))
import fine_tune

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT = 1024
# For machines without the models' files.
SHAPES = {
    EMBEDDER: hf.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6),
    fine_tune.MODEL: workloads.llama_config(gpu=False),
}
RUNNERS = {"eager": "Eager", "inductor": "Inductor", "kiln": "Kiln"}
COLUMNS = [
    *(
        report.Column(f"{title}: {what}", report.figure(runner, key), "{:.1f}", False)
        for what, key in (("total s", "total_s"), ("settled ms", "ms"))
        for runner, title in RUNNERS.items()
    ),
    report.Column("Kiln programs", report.figure("kiln", "programs"), "{}", False),
    report.Column("Kiln error", report.figure("kiln", "error"), "{:.1e}", False),
]


class Steps(NamedTuple):
    """A job that is set up. After `length` steps, it goes through the same ones again."""

    length: int
    values: Iterator[torch.Tensor]  # to compare with eager's
    items_in_each: int = 1


class Setting(NamedTuple):
    runner: str
    device: str
    steps: int
    has_random_weights: bool

    def load(self, kind: Any, name: str) -> Any:
        if self.has_random_weights:
            return kind.from_config(SHAPES[name]).eval()
        return kind.from_pretrained(name, dtype=torch.float32)

    def tokenizer(self) -> Any:
        if self.has_random_weights:
            return hf.ByT5Tokenizer()  # It needs no files.
        return hf.AutoTokenizer.from_pretrained(fine_tune.MODEL)

    def compile(self, model: Any) -> Any:
        compilers = {"inductor": torch.compile, "kiln": kiln.compile}
        return compilers.get(self.runner, lambda same: same)(model.to(self.device))


def embed(setting: Setting) -> Steps:
    model, device = setting.compile(setting.load(hf.AutoModel, EMBEDDER)), setting.device

    @torch.no_grad()
    def step(seed: int) -> torch.Tensor:
        torch.manual_seed(seed)
        lengths = torch.randint(4, 100, (random.Random(seed).randint(1, 16), 1))
        mask = (torch.arange(int(lengths.max())) < lengths).long().to(device)
        ids = torch.randint(999, 30000, mask.shape).to(device) * mask
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu()

    return Steps(setting.steps, map(step, itertools.cycle(range(setting.steps))))


def tune(setting: Setting) -> Steps:
    model = fine_tune.with_lora(setting.load(hf.AutoModelForCausalLM, fine_tune.MODEL))
    batches = list(fine_tune.sums(setting.tokenizer(), setting.steps))
    losses = fine_tune.train(setting.compile(model), batches * 2)
    return Steps(setting.steps, map(torch.tensor, losses))


def generate(setting: Setting) -> Steps:
    """A request for each 25 steps of the other jobs. An item is a token."""
    runner, device = setting.runner, setting.device
    model = setting.load(hf.AutoModelForCausalLM, fine_tune.MODEL).to(device)
    config = hf.CompileConfig(mode="reduce-overhead" if device == "cuda" else "default")
    config._compile_all_devices = True
    settings = {"do_sample": False, "min_new_tokens": 64, "max_new_tokens": 64}
    settings |= {"compile_config": config} if runner == "inductor" else {"disable_compile": True}
    ours = kiln.compile(model) if runner == "kiln" else model
    tokenizer, cache = setting.tokenizer(), hf.StaticCache(model.config, CONTEXT)

    def step(number: int) -> torch.Tensor:
        prompt = tokenizer(f"Here are {number % 8 + 2} facts about pottery.", return_tensors="pt")
        cache.reset()
        return ours.generate(**prompt.to(device), past_key_values=cache, **settings).cpu()

    count = max(setting.steps // 25, 2)
    return Steps(count, map(step, itertools.cycle(range(count))), 64)


JOBS: dict[str, Callable[[Setting], Steps]] = {
    "embed": embed,
    "fine_tune": tune,
    "generate": generate,
}


def measure(name: str, setting: Setting) -> tuple[Figures, list[float]]:
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update({variable: f"{caches}/{variable}" for variable in CACHE_VARIABLES})
        torch.manual_seed(0)
        steps, values, total = JOBS[name](setting), [], 0.0
        for _ in range(steps.length):
            turns.give_way()
            began = time.perf_counter()
            values += next(steps.values).flatten().tolist()
            total += time.perf_counter() - began
        with turns.alone():
            began = time.perf_counter()
            repeated = list(itertools.islice(steps.values, -(-steps.length // 2)))
            settled = (time.perf_counter() - began) / len(repeated) / steps.items_in_each
    figures = {"total_s": total, "ms": settled * 1e3, "programs": kiln.stats()["programs"]}
    print(name, setting.runner, figures, file=sys.stderr)
    return figures, values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1, help="processes that run at once")
    parser.add_argument("--random-weights", action="store_true", help="downloads nothing")
    parser.add_argument("--quick", action="store_true", help="only Kiln and eager; writes no docs")
    args = parser.parse_args()
    machine = (
        describe_machine(args.device, torch.float32) + ", random weights" * args.random_weights
    )
    runners = ("eager", "kiln") if args.quick else RUNNERS
    settings = [Setting(runner, args.device, args.steps, args.random_weights) for runner in runners]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, max_tasks_per_child=1) as pool:
        runs = {
            name: {setting.runner: pool.submit(measure, name, setting) for setting in settings}
            for name in args.names
        }
    measured = {name: Result(machine=machine) for name in runs}
    for name, result in measured.items():
        values = {}
        for runner, run in runs[name].items():
            result.figures[runner], values[runner] = run.result()
        ours, eagers = (torch.tensor(values[runner]).double() for runner in ("kiln", "eager"))
        result.figures["kiln"]["error"] = ((ours - eagers).norm() / eagers.norm()).item()
    table = report.render(measured, {"Jobs": COLUMNS})
    print(table)
    if not args.quick:
        report.write_section(PAGE, f"{args.device} jobs", table)


if __name__ == "__main__":
    main()
